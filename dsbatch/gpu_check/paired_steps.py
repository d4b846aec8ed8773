"""Steps of one ResNet under plain DeepSpeed and under `attach`, timed in turn in the same process."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import Subset, TensorDataset

import dsbatch
from dsbatch.data.batches import ReadyMade
from dsbatch.gpu_check.models import resnet18_widths, resnet_layers

TakeStep = Callable[[], object]


@dataclass(frozen=True)
class StepCase:
    widths: tuple[int, ...]
    """The channels of each residual block."""
    side: int
    micro_batch: int
    accumulation: int = 1
    plain_reduces: bool = True
    """On one rank `attach` leaves out the gradient reduction, which would hide its own cost."""

    def model(self) -> nn.Module:
        return nn.Sequential(*resnet_layers(self.widths))

    def plain_step(self, engine: Any, batch: Any) -> None:
        for _ in range(self.accumulation):
            engine.backward(_loss(engine, batch))
            engine.step()


def resnet18_case(*, is_small: bool) -> StepCase:
    """The small case launches the same kernels, on tensors that are too small to take any time."""
    if is_small:
        return StepCase(resnet18_widths(1), side=8, micro_batch=4)
    return StepCase(resnet18_widths(64), side=32, micro_batch=256)


def plain_steps(case: StepCase) -> TakeStep:
    """A step of plain DeepSpeed, with its data on the device."""
    engine, batch = _engine_and_batch(case)
    engine.enable_backward_allreduce &= case.plain_reduces
    return partial(case.plain_step, engine, batch)


@contextmanager
def both_ways(case: StepCase, settling_steps: int = 6) -> Iterator[tuple[TakeStep, TakeStep]]:
    """A step of plain DeepSpeed, and a settled step under `attach`. Both have their data on the device."""
    plain_step = plain_steps(case)
    engine, batch = _engine_and_batch(case)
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


def _engine_and_batch(case: StepCase) -> tuple[Any, tuple[torch.Tensor, torch.Tensor]]:
    import deepspeed
    from deepspeed.utils import groups

    groups.mpu = None
    torch.manual_seed(0)
    model = case.model()
    config = {
        "train_micro_batch_size_per_gpu": case.micro_batch,
        "gradient_accumulation_steps": case.accumulation,
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "torch_adam": True}},
    }
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
    images = torch.randn(case.micro_batch, 3, case.side, case.side, device=engine.device)
    labels = torch.randint(10, (case.micro_batch,), device=engine.device)
    return engine, (images, labels)


def _loss(engine: Any, batch: Any) -> torch.Tensor:
    return cross_entropy(engine(batch[0]), batch[1])
