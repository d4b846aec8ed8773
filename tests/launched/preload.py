"""What the fork server does once, in place of each rank."""

import importlib.metadata
import os
import sys
from contextlib import suppress
from functools import cache
from importlib import import_module

from tests import current_megatron
from tests.launched import clock

MODULES = [
    "deepspeed.launcher.runner",
    "dsbatch.train.joining",
    "dsbatch.train.ranks",
    "dsbatch.integrations.transformers.attach",
    "peft",
    "pytest",
    "tests.emulated_gpu.graphs",
    "tests.launched.harness",
    "tests.launched.reference",
    "torch.utils.serialization",
    "torchvision",
    "transformers.models.llama.modeling_llama",
    "transformers.trainer",
]
ON_CPU = ["trl.trainer.dpo_trainer", "trl.trainer.sft_trainer"]
"""On a GPU, TRL needs Triton."""
IN_SOME_VERSIONS = [
    "deepspeed.module_inject.auto_ep_layer",
    "deepspeed.runtime.zero.muon.muon_optimizer",  # Each ZeRO engine imports it, and with it the compiler.
]


def preload():
    clock.install()
    importlib.metadata.version = cache(importlib.metadata.version)
    for module in MODULES + (ON_CPU if os.environ["DS_ACCELERATOR"] == "cpu" else []):
        import_module(module)
    for module in IN_SOME_VERSIONS:
        with suppress(ModuleNotFoundError):
            import_module(module)

    if os.path.join(sys.prefix, "megatron") in sys.path:  # noqa: PTH118
        current_megatron.import_trainer()

    clock.share_between_stages()
    import_module("dsbatch.train.profiling.layers")._MAX_ROUNDS = 1  # On this clock all rounds are alike.

    # The libraries do these at their first use.
    deepspeed = import_module("deepspeed")
    dict(deepspeed.ops.__compatible_ops__)
    deepspeed.DeepSpeedConfig({"train_batch_size": 1})
    importlib.metadata.entry_points = cache(importlib.metadata.entry_points)
    importlib.metadata.entry_points(group="torch.distributed.backends")
    for package in ("deepspeed", "dsbatch", "torch"):
        importlib.metadata.version(package)
