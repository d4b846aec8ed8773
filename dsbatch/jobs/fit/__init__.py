"""A Hugging Face job as the memory estimate sees it: read from a user's files, and written back to them."""
