"""What the monitor adds to a short step: host time, tensor operations and waits for the device.

Targets: under 3% of the step, and one wait. On a GPU a short step is bound by the host, which launches the
kernels. So on CPU ranks the model is a ResNet18 whose tensors are too small to take any time, and the
operations that would make the host wait for a GPU are counted. On a GPU it is the real ResNet18.
"""

import argparse
from collections import Counter
from dataclasses import dataclass, replace
from itertools import cycle
from statistics import median, quantiles
from typing import Any

import torch
from torch import distributed, nn
from torch.nn.functional import cross_entropy
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from dsbatch.gpu_check.models import resnet_layers
from dsbatch.gpu_check.paired_steps import StepCase, TakeStep, both_ways, resnet18_case
from dsbatch.launching.devices import Device, place_ranks
from dsbatch.launching.launcher import launch
from dsbatch.train.joining import joined

_READS = {"item", "tolist", "numpy", "cpu", "__float__", "__int__", "__bool__"}


@dataclass(frozen=True)
class _PipelineCase(StepCase):
    stages: int = 2

    def model(self) -> nn.Module:
        from deepspeed.pipe import PipelineModule

        layers = resnet_layers(self.widths)
        return PipelineModule(layers, self.stages, loss_fn=cross_entropy, partition_method="uniform")

    def plain_step(self, engine: Any, batch: Any) -> None:
        engine.train_batch(cycle([batch]))


def resnet18(device: str, accumulation: int = 1, stages: int = 1) -> StepCase:
    case = replace(resnet18_case(is_small=device == "cpu"), accumulation=accumulation)
    return _PipelineCase(**vars(case), stages=stages) if stages > 1 else case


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


def added_counts(plain: TakeStep, monitored: TakeStep, steps: int = 20) -> dict[str, int]:
    """The most waits and operations that any of the monitored steps has beyond a plain one."""

    def counted(step: TakeStep) -> Counter[str]:
        counts: Counter[str] = Counter()
        with _Waits(counts), _Operations(counts):
            step()
        return counts

    usual, found = counted(plain), [counted(monitored) for _ in range(steps)]
    return {name: max(each[name] for each in found) - usual[name] for name in ("waits", "operations")}


def _report(name: str, case: StepCase, rounds: int) -> None:
    from dsbatch.gpu_check.in_turn import seconds_in_turn

    with both_ways(case) as (plain, monitored):
        seconds = seconds_in_turn({"plain": plain, "attach": monitored}, rounds, steps=10)
        counts = added_counts(plain, monitored)
    times = list(zip(seconds["plain"], seconds["attach"], strict=True))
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
