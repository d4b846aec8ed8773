"""Datasets, and which of their samples go to which step, micro-batch and rank."""
