"""The adapter for DeepSpeed's engines."""
