"""Puts the ranks of any program on one GPU. The harness has it on the path only where GPUs are too few."""

import os

if "RANK" in os.environ:
    from dsbatch.device.cluster import export_rank_variables

    export_rank_variables()
