"""Profiling a job's components inside its ranks. `planning/` combines the results into predictions."""
