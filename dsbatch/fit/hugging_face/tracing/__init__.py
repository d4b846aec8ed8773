"""Run one rank of a Hugging Face job under the real DeepSpeed engine, with no GPU, and log its allocations.

The modules here patch torch and DeepSpeed for good, so each run needs a process of its own.
"""
