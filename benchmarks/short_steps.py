"""What the monitor adds to a short step: host time, tensor operations and waits for the device.

Targets: under 3% of the step, and one wait. On a GPU a short step is bound by the host, which launches the
kernels. So on CPU ranks the model is a ResNet18 whose tensors are too small to take any time, and the
operations that would make the host wait for a GPU are counted. On a GPU it is the real ResNet18.
"""

import argparse
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import cycle
from statistics import median, quantiles
from typing import Any

import torch
from torch import distributed, nn
from torch.nn.functional import cross_entropy
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import Subset, TensorDataset
from torchvision.models.resnet import BasicBlock

import dsbatch
from dsbatch.data.batches import ReadyMade
from dsbatch.launching.devices import Device, place_ranks
from dsbatch.launching.launcher import launch
from dsbatch.runtime.entry import joined

Step = Callable[[], object]
_READS = {"item", "tolist", "numpy", "cpu", "__float__", "__int__", "__bool__"}


@dataclass(frozen=True)
class Case:
    widths: tuple[int, ...]
    """The channels of each residual block."""
    side: int
    micro_batch: int
    accumulation: int = 1
    stages: int = 1
    plain_reduces: bool = True
    """On one rank `attach` leaves out the gradient reduction, which would hide its own cost."""

    def layers(self) -> list[nn.Module]:
        torch.manual_seed(0)
        first = self.widths[0]
        stem = (
            nn.Conv2d(3, first, 7, 2, 3, bias=False),
            nn.BatchNorm2d(first),
            nn.ReLU(),
            nn.MaxPool2d(3, 2, 1),
        )
        blocks = [_block(*pair) for pair in zip((first, *self.widths), self.widths, strict=False)]
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(self.widths[-1], 10)
        return [nn.Sequential(*stem), *blocks, nn.Sequential(*head)]


def resnet18(device: str, accumulation: int = 1, stages: int = 1) -> Case:
    width, side, micro_batch = (64, 32, 256) if device == "cuda" else (1, 8, 4)
    widths = tuple(width * factor for factor in (1, 1, 2, 2, 4, 4, 8, 8))
    return Case(widths, side, micro_batch, accumulation, stages)


def _block(inputs: int, outputs: int) -> nn.Module:
    if inputs == outputs:
        return BasicBlock(inputs, outputs)  # type: ignore[no-any-return]
    shortcut = nn.Sequential(nn.Conv2d(inputs, outputs, 1, 2, bias=False), nn.BatchNorm2d(outputs))
    return BasicBlock(inputs, outputs, 2, shortcut)  # type: ignore[no-any-return]


@contextmanager
def both_ways(case: Case) -> Iterator[tuple[Step, Step]]:
    """A step of plain DeepSpeed, and a settled step under `attach`. Both have their data on the device."""
    import deepspeed
    from deepspeed.pipe import PipelineModule
    from deepspeed.utils import groups

    def start() -> Any:
        groups.mpu = None
        model: Any = nn.Sequential(*case.layers())
        if case.stages > 1:
            model = PipelineModule(
                case.layers(), case.stages, loss_fn=cross_entropy, partition_method="uniform"
            )
        config = {
            "train_micro_batch_size_per_gpu": case.micro_batch,
            "gradient_accumulation_steps": case.accumulation,
            "gradient_clipping": 1.0,
            "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "torch_adam": True}},
        }
        return deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]

    def loss_fn(engine: Any, batch: Any) -> torch.Tensor:
        return cross_entropy(engine(batch[0]), batch[1])

    plain, engine = start(), start()
    plain.enable_backward_allreduce &= case.plain_reduces
    images = torch.randn(case.micro_batch, 3, case.side, case.side, device=engine.device)
    batch = images, torch.randint(10, (case.micro_batch,), device=engine.device)

    def plain_step() -> None:
        if case.stages > 1:
            plain.train_batch(cycle([batch]))
            return
        for _ in range(case.accumulation):
            plain.backward(loss_fn(plain, batch))
            plain.step()

    indices = list(range(case.micro_batch)) * (200 * engine.train_batch_size() // case.micro_batch)
    dataset = Subset(ReadyMade(TensorDataset(*batch)), indices)  # type: ignore[arg-type, var-annotated]
    with tempfile.TemporaryDirectory() as folder:
        monitor = dsbatch.attach(engine, dataset, loss_fn=loss_fn, memory_budget="90%", output_dir=folder)
        monitor.resize(micro_batch=case.micro_batch)  # It measures, decides and records, but tries no others.
        steps = (step for _ in cycle([0]) for step in monitor.epoch())
        for _ in range(6):
            plain_step()
            next(steps)
        yield plain_step, lambda: next(steps)


def timed_rounds(plain: Step, monitored: Step, rounds: int, steps: int) -> list[tuple[float, float]]:
    """Seconds a step each way, by round. Within its turn, a way is free to run ahead of the device."""
    from dsbatch.runtime.profiling.clock import seconds_of

    def turn(step: Step) -> float:
        return seconds_of(lambda: [step() for _ in range(steps)]) / steps

    found = []
    for number in range(rounds):
        first, second = map(turn, (monitored, plain) if number % 2 else (plain, monitored))
        found.append((second, first) if number % 2 else (first, second))
    return found


class _Waits(TorchFunctionMode):
    """Counts what drains a GPU's queue: reading a tensor, and making one on the device from a list.

    A tensor that was copied to the host without blocking is no longer on the device.
    """

    def __init__(self, counts: Counter[str]) -> None:
        super().__init__()
        self._counts = counts
        self._on_host: list[torch.Tensor] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        reads_device = name in _READS and not any(args[0] is each for each in self._on_host)
        self._counts["waits"] += reads_device or (name == "tensor" and "device" in kwargs)
        result = function(*args, **kwargs)
        if name == "to" and args[1:2] == ("cpu",) and kwargs.get("non_blocking"):
            self._on_host.append(result)
        return result


class _Operations(TorchDispatchMode):
    """Counts the operations that would each launch a kernel, which views do not."""

    def __init__(self, counts: Counter[str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self._counts = counts

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._counts["operations"] += operator.namespace == "aten" and not operator.is_view
        return operator(*args, **kwargs or {})


def added_counts(plain: Step, monitored: Step, steps: int = 20) -> dict[str, int]:
    """The most waits and operations that any of the monitored steps has beyond a plain one."""

    def counted(step: Step) -> Counter[str]:
        counts: Counter[str] = Counter()
        with _Waits(counts), _Operations(counts):
            step()
        return counts

    usual, found = counted(plain), [counted(monitored) for _ in range(steps)]
    return {name: max(each[name] for each in found) - usual[name] for name in ("waits", "operations")}


def _report(name: str, case: Case, rounds: int) -> None:
    with both_ways(case) as ways:
        times, counts = timed_rounds(*ways, rounds, 10), added_counts(*ways)
    if distributed.get_rank() == 0:
        low, ratio, high = quantiles([ours / theirs for theirs, ours in times])
        added = median(ours - theirs for theirs, ours in times)
        print(
            f"{name}: plain {1000 * median(theirs for theirs, _ in times):.2f} ms a step, "
            f"{1000 * added:.2f} ms more under attach, {ratio:.3f} times "
            f"(quartiles {low:.3f} to {high:.3f}); "
            f"{counts['waits']} more waits, {counts['operations']} more operations",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2], choices=[1, 2])
    parser.add_argument("--device", type=Device, default=Device.AUTO)
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.local_rank is None:
        for ranks in arguments.ranks:
            program = [__file__, f"--rounds={arguments.rounds}"]
            launch(program, place_ranks(ranks, arguments.device), variables={"OMP_NUM_THREADS": "1"})
        return
    with joined():
        from deepspeed.accelerator import get_accelerator

        device = get_accelerator().device_name()
        if distributed.get_world_size() == 1:
            _report("one rank", resnet18(device), arguments.rounds)
            same_work = replace(resnet18(device), plain_reduces=False)
            _report("one rank, neither reducing", same_work, arguments.rounds)
        else:
            _report("two data-parallel ranks", resnet18(device), arguments.rounds)
            _report("two stages, accumulation 4", resnet18(device, 4, 2), arguments.rounds)


if __name__ == "__main__":
    main()
