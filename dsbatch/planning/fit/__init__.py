"""Whether a Hugging Face job fits a GPU, from a trace of its allocations."""
