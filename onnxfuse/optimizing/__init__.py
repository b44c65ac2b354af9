"""`optimize`: the pipeline, the check of each kernel, and the report."""
