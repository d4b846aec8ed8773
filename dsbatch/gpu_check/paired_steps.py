"""Steps of one ResNet under plain DeepSpeed and under `attach`, timed in turn in the same process."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count, cycle
from typing import Any

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import Subset, TensorDataset

import dsbatch
from dsbatch.data.batches import ReadyMade
from dsbatch.gpu_check.narrow_models import resnet18_widths, resnet_layers

TakeStep = Callable[[], object]


@dataclass(frozen=True)
class StepCase:
    widths: tuple[int, ...]
    """The channels of each residual block."""
    side: int
    micro_batch: int
    accumulation: int = 1
    stages: int = 1
    plain_reduces: bool = True
    """On one rank `attach` leaves out the gradient reduction, which would hide its own cost."""


def resnet18_case(*, is_small: bool) -> StepCase:
    """The small case launches the same kernels, on tensors that are too small to take any time."""
    if is_small:
        return StepCase(resnet18_widths(1), side=8, micro_batch=4)
    return StepCase(resnet18_widths(64), side=32, micro_batch=256)


@contextmanager
def both_ways(case: StepCase, settling_steps: int = 6) -> Iterator[tuple[TakeStep, TakeStep]]:
    """A step of plain DeepSpeed, and a settled step under `attach`. Both have their data on the device."""
    plain = _start_engine(case)
    plain.enable_backward_allreduce &= case.plain_reduces
    engine = _start_engine(case)
    images = torch.randn(case.micro_batch, 3, case.side, case.side, device=engine.device)
    batch = images, torch.randint(10, (case.micro_batch,), device=engine.device)

    def plain_step() -> None:
        if case.stages > 1:
            plain.train_batch(cycle([batch]))
            return
        for _ in range(case.accumulation):
            plain.backward(_loss(plain, batch))
            plain.step()

    indices = list(range(case.micro_batch)) * (200 * engine.train_batch_size() // case.micro_batch)
    dataset = Subset(ReadyMade(TensorDataset(*batch)), indices)  # type: ignore[arg-type, var-annotated]
    with tempfile.TemporaryDirectory() as folder:
        monitor = dsbatch.attach(engine, dataset, loss_fn=_loss, memory_budget="90%", output_dir=folder)
        monitor.resize(micro_batch=case.micro_batch)  # It measures, decides and records, but tries no others.
        steps = (step for _ in count() for step in monitor.epoch())
        for _ in range(settling_steps):
            plain_step()
            next(steps)
        yield plain_step, lambda: next(steps)


def timed_rounds(plain: TakeStep, monitored: TakeStep, rounds: int, steps: int) -> list[tuple[float, float]]:
    """Seconds a step each way, by round. Within its turn, a way is free to run ahead of the device."""
    from dsbatch.device.timer import seconds_of

    def turn(step: TakeStep) -> float:
        return seconds_of(lambda: [step() for _ in range(steps)]) / steps

    times = []
    for number in range(rounds):
        order = (monitored, plain) if number % 2 else (plain, monitored)
        seconds = {way: turn(way) for way in order}
        times.append((seconds[plain], seconds[monitored]))
    return times


def _start_engine(case: StepCase) -> Any:
    import deepspeed
    from deepspeed.pipe import PipelineModule
    from deepspeed.utils import groups

    groups.mpu = None
    torch.manual_seed(0)
    layers = resnet_layers(case.widths)
    if case.stages > 1:
        model = PipelineModule(layers, case.stages, loss_fn=cross_entropy, partition_method="uniform")
    else:
        model = nn.Sequential(*layers)
    config = {
        "train_micro_batch_size_per_gpu": case.micro_batch,
        "gradient_accumulation_steps": case.accumulation,
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "torch_adam": True}},
    }
    return deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]


def _loss(engine: Any, batch: Any) -> torch.Tensor:
    return cross_entropy(engine(batch[0]), batch[1])
