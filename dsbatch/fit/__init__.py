"""Whether a job will fit in memory, answered before it is launched."""
