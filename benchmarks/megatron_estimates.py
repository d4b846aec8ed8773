"""The memory estimates for Megatron, against a paper, Megatron's own estimator, and its logs from H100s."""

import argparse
import json
import re
import sys
from contextlib import suppress
from importlib import util
from itertools import product
from pathlib import Path
from statistics import median
from types import ModuleType, SimpleNamespace

import yaml

from dsbatch.batch import SizeError
from dsbatch.fit.megatron.transformer_memory import Memory, Transformer
from dsbatch.job_files.findings import GPUS
from dsbatch.job_files.megatron.arguments import GLOBAL, MICRO, PP, TP, Arguments
from dsbatch.job_files.megatron.rules import layout_errors, sizes_of
from dsbatch.job_files.syntax.document import lookup
from dsbatch.job_files.syntax.values import UnknownError
from dsbatch.units import GIB

# Korthikanti et al. 2022, table 3 and figure 1. Heads, hidden size, layers, stages, virtual stages, micro-
# and global batch; then GiB of weights and optimizer, of activations, and of those with both savings.
PAPER = {
    "22B": (64, 6144, 48, 1, 1, 4, 4, 45.56, 59.25, 9.56),
    "175B": (96, 12288, 96, 8, 3, 1, 64, 45.56, 66.84, 12.35),
    "530B": (128, 20480, 105, 35, 3, 1, 280, 31.64, 114.02, 23.08),
    "1T": (160, 25600, 128, 64, 1, 1, 512, 32.96, 131.25, 26.56),
}
SHAPE = ("num-layers", "hidden-size", "ffn-hidden-size", "num-attention-heads", "num-query-groups")
MODELS = {
    "GPT 6.7B": ((32, 4096, 16384, 32, 32), {"vocab-size": 51200, "seq-length": 2048}),
    "GPT 175B": ((96, 12288, 49152, 96, 96), {"vocab-size": 51200, "seq-length": 2048}),
    "Llama 8B": ((32, 4096, 14336, 32, 8), {"vocab-size": 129024, "seq-length": 8192, "swiglu": True}),
    "Llama 70B": ((80, 8192, 28672, 64, 8), {"vocab-size": 129024, "seq-length": 8192, "swiglu": True}),
}
SAVINGS = {"sequence-parallel": True, "recompute-granularity": "selective"}
NOT_ESTIMATED = re.compile(
    "fp8|fp4|offload|hybrid|precision-aware|layout|cuda-graph|fsdp|inference|muon|grpo"
)


def stages(arguments: Arguments) -> list[Memory]:
    return list(Transformer(arguments, sizes_of(arguments).accumulation).stages())


def show(name: str, ratios: list[float]) -> None:
    errors = [ratio - 1 for ratio in ratios]
    spread = f"{min(errors):+.1%} to {max(errors):+.1%}"
    print(f"{name}: {len(errors)} cases, median error {median(map(abs, errors)):.1%} ({spread})")


def against_paper() -> None:
    ratios = []
    for heads, hidden, layers, pp, virtual, micro, total, *published in PAPER.values():
        flags = {GPUS: 8 * pp, TP: 8, PP: pp, MICRO: micro, GLOBAL: total, "vocab-size": 51200, "bf16": True}
        flags |= {"num-attention-heads": heads, "hidden-size": hidden, "num-layers": layers}
        flags |= {"seq-length": 2048, "num-virtual-stages-per-pipeline-rank": virtual}
        plain = Arguments({}).changed(flags | {"attention-backend": "unfused"})
        first, saving = stages(plain)[0], stages(plain.changed(SAVINGS))[0]
        ours = first.weights + first.optimizer, first.activations, saving.activations
        ratios.append([amount / GIB / theirs for amount, theirs in zip(ours, published, strict=True)])
    names = "weights and optimizer", "activations", "activations with both savings"
    for name, column in zip(names, zip(*ratios, strict=True), strict=True):
        show(f"paper, {name}", list(column))


def load_estimator(checkout: Path) -> ModuleType:
    """Without the rest of `megatron.training`, which needs a newer Python."""
    sys.modules["training"] = ModuleType("training")
    sys.modules["training.utils"] = SimpleNamespace(is_hybrid_model=None, print_rank_0=None)
    path = checkout / "megatron/training/theoretical_memory_usage.py"
    spec = util.spec_from_file_location("training.estimator", path)
    spec.loader.exec_module(module := util.module_from_spec(spec))
    return module


class Namespace(SimpleNamespace):
    def __getattr__(self, name: str) -> None:
        return None


def against_estimator(estimator: ModuleType) -> None:
    for name, (shape, more) in MODELS.items():
        state, activations = [], []
        for tp, pp, micro, shards in product((1, 2, 4, 8), (1, 2, 4, 8), (1, 4), (False, True)):
            flags = dict(zip(SHAPE, shape, strict=True)) | more | SAVINGS
            flags |= {GPUS: 128, TP: tp, PP: pp, MICRO: micro, GLOBAL: 1024, "bf16": True}
            flags |= {"group-query-attention": True, "use-distributed-optimizer": shards}
            arguments = Arguments({}).changed(flags)
            ours, sizes = stages(arguments)[0], sizes_of(arguments)
            theirs = Namespace(
                **{flag.replace("-", "_"): value for flag, value in flags.items()},
                kv_channels=shape[1] // shape[3],
                padded_vocab_size=more["vocab-size"],
                world_size=128,
                data_parallel_size=sizes.data_parallel,
                expert_tensor_parallel_size=tp,
                expert_model_parallel_size=1,
            )
            state.append(
                (ours.weights + ours.optimizer) / estimator.compute_weight_and_optimizer_memory(theirs)
            )
            activations.append(
                ours.activations / estimator.compute_activation_memory(theirs, sizes.accumulation)
            )
        show(f"estimator, {name}, weights and optimizer", state)
        show(f"estimator, {name}, activations", activations)


def against_logs(checkout: Path) -> None:
    """The last of eight ranks logs the allocator's peak in Megatron-LM's functional tests."""
    ratios, covered = [], 0
    for path in sorted(
        checkout.glob("tests/functional_tests/test_cases/gpt/*/golden_values_dev_dgx_h100.json")
    ):
        given = yaml.safe_load(path.with_name("model_config.yaml").read_text()).get("MODEL_ARGS", {})
        flags = {flag.lstrip("-"): value for flag, value in given.items() if value is not False}
        logged = lookup(json.loads(path.read_text()), "mem-max-allocated-bytes", "values", default={})
        peaks = [value for value in logged.values() if not isinstance(value, str)]
        arguments = Arguments({}).changed(flags | {GPUS: 8})
        if peaks and not any(map(NOT_ESTIMATED.search, flags)) and not layout_errors(arguments):
            with suppress(UnknownError, SizeError):
                last = stages(arguments)[-1]
                ratios.append((last.total - last.overhead) / max(peaks))
                covered += last.total >= max(peaks)
    show("H100 logs, without the overhead", ratios)
    print(f"with the overhead, {covered} of {len(ratios)} estimates are at or above the logged peak")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megatron", type=Path, metavar="DIR", help="a checkout of Megatron-LM")
    against_paper()
    if checkout := parser.parse_args().megatron:
        against_estimator(load_estimator(checkout))
        against_logs(checkout)
