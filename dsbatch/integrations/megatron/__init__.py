"""Megatron-Core: running a step's schedule at other sizes, with other recomputation, or a second time."""
