"""DeepSpeed's own reading of a config."""

from types import SimpleNamespace
from unittest.mock import patch

from deepspeed.runtime import config as deepspeed_config


def deepspeed_sizes(config, data_parallel):
    """(global batch, micro-batch, accumulation) by `DeepSpeedConfig`, or None if it refuses the config."""
    ranks = SimpleNamespace(get_data_parallel_world_size=lambda: data_parallel)
    # With no process group it would suppose one rank.
    with patch.object(deepspeed_config.dist, "get_rank", return_value=0):
        try:
            read = deepspeed_config.DeepSpeedConfig(config, ranks)
        except (
            AssertionError,
            TypeError,
            ValueError,
            ZeroDivisionError,
            deepspeed_config.DeepSpeedConfigError,
        ):
            return None
    assert read.world_size == data_parallel
    return read.train_batch_size, read.train_micro_batch_size_per_gpu, read.gradient_accumulation_steps


def triple(sizes):
    return sizes and (sizes.global_batch, sizes.micro_batch, sizes.accumulation)
