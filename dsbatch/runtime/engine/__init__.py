"""The only code that touches DeepSpeed's internals."""
