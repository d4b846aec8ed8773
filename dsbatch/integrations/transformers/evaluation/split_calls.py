"""Choosing in how many parts a call of the model runs, and replaying it after an OOM."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from dsbatch.data.collating import tensors_in
from dsbatch.data.randomness import random_state, set_random_state
from dsbatch.device.collectives import RankGroup
from dsbatch.device.meter import Meter
from dsbatch.errors import is_out_of_memory, one_line
from dsbatch.integrations.transformers.errors import OutOfMemoryAsLoaded
from dsbatch.integrations.transformers.evaluation.call_rows import CallRows, CannotSplit
from dsbatch.monitor.oom import DroppedStep
from dsbatch.monitor.shared_path import OtherPath, SharedPath
from dsbatch.monitor.step_guard import StepGuard

Join = Callable[[CallRows, Sequence[range]], Any]
_NO_PROOF = "two samples do not fit together to show that your model's code allows that"


class CallGuard:
    """Runs work that may run out of memory. At ZeRO 3 the ranks do so together, and otherwise each alone."""

    def __init__(self, device: torch.device, *, is_sharded: bool) -> None:
        self.ranks = RankGroup.of(device) if is_sharded else RankGroup.alone(device)
        self._is_sharded = is_sharded
        self._guard = StepGuard(self.ranks)
        self._path = SharedPath(self.ranks)

    def run(self, work: Callable[[], Any], limit: AbstractContextManager[None], *, is_split: bool) -> Any:
        """It raises `DroppedStep` on all the ranks."""
        results = []
        earlier_random_state = random_state(self.ranks.device)

        def passes() -> None:
            with limit, ExitStack() as undo:
                if self._is_sharded and is_split:
                    self._follow_one_path(undo)
                try:
                    results.append(work())
                except Exception as error:
                    if is_out_of_memory(error) or not is_split:
                        raise
                    raise CannotSplit(f"a part of it fails ({one_line(error)})") from None

        try:
            self._guard.run(passes, self._drop, lambda wait, *arguments: wait(*arguments))
        except DroppedStep:
            results.clear()
            self._drop()
            set_random_state(earlier_random_state, self.ranks.device)
            raise
        return results.pop()

    def _follow_one_path(self, undo: ExitStack) -> None:
        from dsbatch.integrations.deepspeed.guard import report_gathers

        self._path.forget()
        self._path.begin()
        report_gathers(undo, self._path)

    def _drop(self) -> None:
        if self._is_sharded:
            from dsbatch.integrations.deepspeed.gradients import reset_stage_3_engines

            reset_stage_3_engines()


class SplitCalls:
    """The calls of one function in one evaluation."""

    def __init__(
        self, guard: CallGuard, meter: Meter, budget: int, tolerance: float | None, *, is_known: bool
    ) -> None:
        """`tolerance` is that of the proof, relative to a tensor's norm. With None, there is no proof.

        A model that `is_known` has no code of the user's, and may be split if the proof does not fit.
        """
        self._is_known = is_known
        self._guard = guard
        self._meter = meter
        self._budget = budget
        self._tolerance = tolerance
        self._most_size = math.inf
        self._obstacle: str | None = None
        self.replays = 0

    def run(self, stock: Callable[..., Any], join: Join, call: CallRows, *, is_exact: bool = True) -> Any:
        """Unless splitting `is_exact`, it is the last resort, and the budget does not hold."""
        ranks = self._guard.ranks
        wanted, counts = ranks.gather([call.size / self._most_size, call.count])
        most_parts = int(min(counts))
        parts = min(max(1, math.ceil(max(wanted))), most_parts)
        while True:
            parts = 1 if self._obstacle else parts
            is_smallest = bool(self._obstacle) or parts == most_parts
            # The last attempt has no limit, so that the budget never ends a job that would have run.
            is_limited = is_exact and not is_smallest
            try:
                return self._attempt(stock, join, call, parts, is_limited=is_limited)
            except DroppedStep as dropped:
                rank = dropped.rank
                finding = dropped.unproven
            self.replays += 1
            self._meter.release()
            if isinstance(finding, OtherPath):
                self._obstacle = "its parts run other modules on some ranks, which ZeRO 3 does not allow"
            elif finding:
                self._obstacle = str(finding)
            elif is_smallest:
                raise self._error(rank, parts)
            else:
                parts = min(2 * parts, most_parts)
                self._most_size = call.size / parts

    def _attempt(
        self, stock: Callable[..., Any], join: Join, call: CallRows, parts: int, *, is_limited: bool
    ) -> Any:
        args, kwargs = call.whole
        work = partial(stock, *args, **kwargs)
        if parts > 1:
            self._prove(join, call)
            work = partial(join, call, _split(call.count, parts))
        self._meter.start_step()
        limit = self._meter.limit(self._budget) if is_limited else nullcontext()
        result = self._guard.run(work, limit, is_split=parts > 1)
        # A CPU has no limit, so there a peak above the budget makes only the later calls smaller.
        if is_limited and self._meter.peak().floor_bytes > self._budget:
            self._most_size = call.size / parts / 2
        return result

    def _prove(self, join: Join, call: CallRows) -> None:
        """Two rows must give the same together as apart. It raises `DroppedStep` if they do not."""
        tolerance, self._tolerance = self._tolerance, None
        if tolerance is None:
            return

        def compare() -> None:
            mask = call.part(range(2))[1].get("attention_mask")
            apart, together = (
                [_without_padding(tensor, mask) for tensor in tensors_in(join(call, parts))]
                for parts in ([range(1), range(1, 2)], [range(2)])
            )
            if len(apart) != len(together) or not all(map(partial(_are_close, tolerance), apart, together)):
                raise CannotSplit("the model gives a sample other values in another batch")

        try:
            self._guard.run(compare, nullcontext(), is_split=True)
        except DroppedStep as dropped:
            if dropped.unproven:
                raise
            if not self._is_known:
                raise DroppedStep(dropped.rank, CannotSplit(_NO_PROOF)) from None

    def _error(self, rank: int, parts: int) -> OutOfMemoryAsLoaded:
        who = f"Rank {rank}" if self._guard.ranks.size > 1 else "This rank"
        if self._obstacle:
            cause = f"a batch in evaluation, which cannot be split, as {self._obstacle}"
            advice = "Lower per_device_eval_batch_size."
        elif parts > 1:
            cause = "one sample in evaluation, beside the outputs of its whole batch"
            advice = "Lower per_device_eval_batch_size, or use shorter samples."
        else:
            cause = "one sample in evaluation"
            advice = "Use shorter samples."
        kind = self._guard.ranks.device.type.upper()
        return OutOfMemoryAsLoaded(f"{kind} out of memory. {who} has no room for {cause}. {advice}")


def _split(rows: int, parts: int) -> list[range]:
    return [
        range(start, end) for start, end in pairwise(rows * number // parts for number in range(parts + 1))
    ]


def _without_padding(values: torch.Tensor, mask: Any) -> torch.Tensor:
    """Qwen2-VL gives the padding other positions in a call that has no image."""
    is_by_token = isinstance(mask, torch.Tensor) and mask.dim() == 2 and values.shape[:2] == mask.shape
    return values[mask != 0] if is_by_token else values


def _are_close(tolerance: float, one: torch.Tensor, other: torch.Tensor) -> bool:
    if one.shape != other.shape:
        return False
    one, other = (tensor.float().nan_to_num(0, 0, 0) for tensor in (one, other))
    return bool((one - other).norm() <= tolerance * other.norm())
