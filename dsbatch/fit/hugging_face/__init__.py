"""The memory of a Hugging Face job, estimated from traces of the real engine."""
