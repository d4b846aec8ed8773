"""Reads launches as JSON, and prints why a current Megatron would refuse each one, or null.

A launch is a world size and a list of words. It meets what Megatron checks before it builds a model.
"""

import contextlib
import io
import json
import os
import sys
from copy import deepcopy
from types import SimpleNamespace
from unittest.mock import patch

from tests import current_megatron


class Passed(Exception):
    """Megatron has got past its checks, and asks for a process group."""


def start(parser, world_size, words):
    import torch
    from megatron.core import num_microbatches_calculator, parallel_state
    from megatron.core.transformer.transformer_block import get_num_layers_to_build
    from megatron.training import argument_utils, arguments

    flags = deepcopy(parser.parse_args(words))
    flags.rank = 0
    flags.world_size = world_size
    with patch.object(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=9, minor=0)):
        arguments.validate_args(flags)
    config = argument_utils.core_transformer_config_from_args(flags)
    num_microbatches_calculator.ConstantNumMicroBatchesCalculator(
        flags.global_batch_size, flags.micro_batch_size, flags.data_parallel_size, False, 1
    )
    for rank in range(0 if config.pipeline_model_parallel_layout else config.pipeline_model_parallel_size):
        get_num_layers_to_build(config, 0 if config.virtual_pipeline_model_parallel_size else None, rank)
    with (
        patch.multiple(
            torch.distributed,
            is_initialized=lambda: True,
            get_world_size=lambda *_: world_size,
            get_rank=lambda *_: 0,
        ),
        patch.object(parallel_state, "create_group", side_effect=Passed),
        contextlib.suppress(Passed),
    ):
        parallel_state.initialize_model_parallel(
            config.tensor_model_parallel_size,
            config.pipeline_model_parallel_size,
            context_parallel_size=config.context_parallel_size,
            expert_model_parallel_size=config.expert_model_parallel_size,
            expert_tensor_parallel_size=config.expert_tensor_parallel_size,
        )


def refusal(parser, world_size, words):
    try:
        start(parser, world_size, words)
    except (AssertionError, ValueError, RuntimeError) as error:
        return str(error) or type(error).__name__
    return None


def main():
    import argparse

    from megatron.training.arguments import add_megatron_arguments

    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    parser = add_megatron_arguments(argparse.ArgumentParser(allow_abbrev=False))
    with contextlib.redirect_stdout(io.StringIO()):
        refusals = [refusal(parser, *launch) for launch in json.load(sys.stdin)]
    print(json.dumps(refusals))


if __name__ == "__main__":
    current_megatron.import_trainer()
    main()
