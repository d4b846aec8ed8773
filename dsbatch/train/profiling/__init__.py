"""Profiling a job's components inside its ranks. `cost_model/` combines the results into predictions."""
