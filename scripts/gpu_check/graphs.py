"""The main job on one rank with CUDA graphs, against plain DeepSpeed and against itself without them."""

import io
import json
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from benchmarks.in_turn import seconds_in_turn, started
from dsbatch.runtime.timed_steps import take_steps
from scripts.gpu_check.result import Result

_TARGET = 2.3


def main_job(device: str, folder: Path) -> Result:
    total, rounds, steps = (256, 12, 16) if device == "cuda" else (4, 1, 1)
    sizes = [f"train_batch_size={total}", f"train_micro_batch_size_per_gpu={total}", "dsbatch.stages=1"]
    monitor, _ = started("resnet18", [*sizes, "dsbatch.cuda_graphs=true"], ranks=1)
    with monitor:
        list(take_steps(monitor, 2 * steps))
        turns = {"dsbatch": lambda: list(take_steps(monitor, steps))}
        turns |= {f"plain at {size}": _plain(device, size, total, steps) for size in (total, total // 2)}
        times = seconds_in_turn(turns, rounds)
    ours = times.pop("dsbatch")
    best = min(times.values(), key=median)
    ratio = median(theirs / own for theirs, own in zip(best, ours, strict=True))
    return Result.against_target(
        device,
        ratio >= _TARGET,
        f"{ratio:.2f} times plain DeepSpeed's best, which takes {1000 * median(best) / steps:.1f} ms a step "
        f"(target {_TARGET})",
        seconds=median(ours) / steps,
        plain_seconds=median(best) / steps,
    )


def same_losses(device: str, folder: Path) -> Result:
    """With accumulation, and under SGD, as Adam would hide a wrong sum of gradients."""
    size, steps = (32, 5) if device == "cuda" else (2, 2)
    job = [f"train_batch_size={4 * size}", f"train_micro_batch_size_per_gpu={size}", "dsbatch.stages=1"]
    job += [f"optimizer={json.dumps({'type': 'SGD', 'params': {'lr': 0.01}})}", "scheduler=null"]
    job += ["gradient_clipping=0", "dsbatch.monitor=null"]
    losses, notes = [], io.StringIO()
    for value in ("false", "true"):
        monitor, _ = started("resnet18", [*job, f"dsbatch.cuda_graphs={value}"], ranks=1)
        with monitor, redirect_stderr(notes):
            losses.append(torch.tensor([step.loss or torch.nan for step in take_steps(monitor, steps)]))
    difference = float((losses[1] / losses[0] - 1).abs().max())
    return Result.of(
        {"the losses differ": not difference < 0.01}
        | {line: "without CUDA graphs" in line for line in notes.getvalue().splitlines()},
        f"the losses of {steps} steps are within {difference:.1e} of those without graphs",
        losses=[each.tolist() for each in losses],
    )


def _plain(device: str, micro_batch: int, total: int, steps: int) -> Any:
    import deepspeed
    from torchvision.models import resnet18

    config = {
        "train_batch_size": total,
        "train_micro_batch_size_per_gpu": micro_batch,
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": {"lr": 0.001, "torch_adam": True}},
    }
    model = resnet18(num_classes=10)
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
    images = torch.randn(micro_batch, 3, 32, 32, device=device)
    return partial(_take, engine, images, torch.randint(10, (micro_batch,), device=device), steps)


def _take(engine: Any, images: torch.Tensor, labels: torch.Tensor, steps: int) -> float:
    for _ in range(steps * engine.gradient_accumulation_steps()):
        engine.backward(loss := cross_entropy(engine(images), labels))
        engine.step()
    return loss.item()
