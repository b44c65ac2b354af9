"""Reading and writing models and their weights."""
