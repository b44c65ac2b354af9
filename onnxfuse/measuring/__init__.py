"""`verify` and `bench`: running whole models, to compare their results and their times."""
