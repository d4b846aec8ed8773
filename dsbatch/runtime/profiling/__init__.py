"""Measuring a job's parts inside its ranks, for `planning/` to put together."""
