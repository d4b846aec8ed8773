"""Importing a current megatron-core where there is no compiler."""

import os

from dsbatch.gpu_check import megatron_import


def import_trainer():
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # Megatron compiles its fused functions.
    megatron_import.import_trainer()
