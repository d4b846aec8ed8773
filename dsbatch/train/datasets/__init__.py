"""The built-in datasets, and the batches of a job's samples."""
