"""The study's runs. Each is a launch of its own, for one epoch."""

import json
import subprocess
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

from dsbatch.job_files.job import job_for, read_job
from dsbatch.launching.devices import Placement
from dsbatch.launching.launcher import launch_job
from dsbatch.records.run import Step, read_summary
from dsbatch.records.step_log import read_steps

MODELS = {"ResNet18": ("resnet18", 1e-3), "VGG11": ("vgg11-cifar", 3e-4)}
DATASETS = {"MNIST": "mnist", "CIFAR-10": "cifar10"}
BASE = "base"
FACTORS = {
    "global batch": {"32": {"total": 32}, "64": None, "256": {"total": 256}},
    "micro-batch": {"8": {"size": 8}, "16": None, "64": {"size": 64}},
    "partitioning": {
        "by parameters": {"cuts": "parameters"},
        "by time": None,
        "data-parallel": {"stages": 1},
    },
}
"""One at a time. None is the base: global batch 64, micro-batch 16, and two stages cut by time."""
MODE_PAIRS = (("ResNet18", "MNIST"), ("VGG11", "CIFAR-10"))
DROP = range(12, 22)
SAFE, FAST = 8, 64


@dataclass(frozen=True)
class Result:
    pair: tuple[str, str]
    name: str
    summary: dict[str, Any]
    steps: list[Step]
    low_bytes: int = 0
    """The budget during the drop."""

    @property
    def peak_bytes(self) -> int:
        return max(max(step.peak_bytes) for step in self.steps)


@cache
def cuts_by_parameters(model: str) -> list[int]:
    import torch
    from deepspeed.runtime.utils import partition_balanced

    from dsbatch.models.lazy_model import LazyModel

    job = job_for(read_job("resnet18-mnist", [f"dsbatch.model={model}"]), 2)
    counts = LazyModel.of(job, torch.zeros(2, 3, 32, 32), as_layers=True).parameter_counts()
    return [int(partition_balanced(list(map(sum, counts)), 2)[1])]


@dataclass(frozen=True)
class Runner:
    data_dir: Path
    output: Path
    placement: Placement

    def repeat(self, seed: int, parts: Collection[str]) -> Iterator[Result]:
        """Every second repeat takes its runs in the other order."""
        order = -1 if seed % 2 else 1
        for pair in product(MODELS, DATASETS):
            if "factors" in parts:
                yield from self._factors(pair, seed, order)
            if "modes" in parts and pair in MODE_PAIRS:
                yield from self._modes(pair, seed, order)

    def _factors(self, pair: tuple[str, str], seed: int, order: int) -> Iterator[Result]:
        yield (base := self._run(pair, BASE, seed))
        levels = [
            (f"{factor} {name}", each) for factor, named in FACTORS.items() for name, each in named.items()
        ]
        for name, change in levels[::order]:
            if change:
                yield self._run(pair, name, seed, **{"cuts": base.summary["cuts"], **change})

    def _modes(self, pair: tuple[str, str], seed: int, order: int) -> Iterator[Result]:
        """At DeepSpeed's own cut. At the other, weights set the peak, and no size would save memory."""
        common = {"samples": 4096, "total": 128, "cuts": "parameters"}
        fixed = [
            self._run(pair, f"fixed at {size}", seed, size=size, **common) for size in (SAFE, FAST)[::order]
        ]
        least, most = sorted(each.peak_bytes for each in fixed)
        low, high = least + 9 * (most - least) // 10, 2 * most
        yield from (Result(pair, each.name, each.summary, each.steps, low) for each in fixed)
        budgets = {"steady": high, "changing": [[0, high], [DROP.start, low], [DROP.stop, high]]}
        modes = {"hold": {}, "elastic": {"mode": "elastic", "global_batch": [64, 256]}}
        runs = [*product(modes, budgets), ("moving cuts", "changing")]
        for mode, memory in runs[::order]:
            monitor = {"memory_budget": budgets[memory], **modes.get(mode, {"move_cuts": True})}
            made = self._run(pair, f"{mode}, {memory}", seed, size=SAFE, monitor=monitor, **common)
            yield Result(pair, made.name, made.summary, made.steps, low * (memory == "changing"))

    def _run(
        self, pair, name, seed, samples=2048, total=64, size=16, stages=2, cuts=None, monitor=None
    ) -> Result:
        model, rate = MODELS[pair[0]]
        folder = self.output / "-".join([*pair, *name.replace(",", "").split(), str(seed)]).lower()
        if not read_summary(folder):
            cuts = cuts_by_parameters(model) if cuts == "parameters" else cuts
            section = {"model": model, "dataset": f"benchmarks.study.data:{DATASETS[pair[1]]}", "epochs": 1}
            section |= {"batch_norm_group": False, "checkpoint_every": False}
            section |= {
                "data_dir": str(self.data_dir),
                "output_dir": str(folder),
                "seed": seed,
                "stages": stages,
            }
            section |= {"cuts": cuts if stages > 1 else None, "monitor": monitor}
            # Only the runs that take a profile would add these, and so differ in more than one setting.
            section |= {"channels_last": False, "deferred_gradients": False}
            settings = {f"dsbatch.{key}": value for key, value in section.items()}
            settings |= {"train_batch_size": total, "train_micro_batch_size_per_gpu": size}
            settings |= {"optimizer.params.lr": rate, "optimizer.params.fused": True}
            settings["scheduler"] = {"type": "CosineAnnealingLR", "params": {"T_max": samples // total}}
            job = read_job(
                "resnet18-mnist", [f"{key}={json.dumps(value)}" for key, value in settings.items()]
            )
            start = time.perf_counter()
            launch_job(
                job.data, ["--overwrite"], self.placement, subprocess.DEVNULL, {"STUDY_SAMPLES": str(samples)}
            )
            print(f"{folder.name}: {time.perf_counter() - start:.0f} s", flush=True)
        return Result(pair, name, read_summary(folder), read_steps(folder))
