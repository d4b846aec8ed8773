"""Recomputing as few of a model's checkpointed blocks as the budget allows, where steps are not regrouped.

1. The search for the micro-batch settles.
2. One step measures each block while it is recomputed.
3. The blocks that fit keep their activations, and the search starts again, perhaps at a smaller micro-batch.
4. If it settles at a slower step, the earlier choice comes back. Otherwise more blocks may follow.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np

from dsbatch.device.memory import make_meter
from dsbatch.device.meter import Meter
from dsbatch.models.checkpointing import Block
from dsbatch.monitor.backend import ResizingBackend
from dsbatch.monitor.controller import Controller
from dsbatch.policy.ban import NO_BAN
from dsbatch.policy.global_batch import GlobalBatchState
from dsbatch.policy.plain_blocks import BlockChoice, fastest_choice, most_plain_blocks
from dsbatch.records.run import Step

_BUDGET_GROWTH = 1.1
"""A budget that grows by this factor may have room for more blocks."""


class BlockRelease:
    """Make it, and call its methods, on all ranks."""

    def __init__(
        self,
        backend: ResizingBackend,
        controller: Controller,
        blocks: Sequence[Block],
        must_stay: Callable[[], bool],
        *,
        is_timed: bool,
    ) -> None:
        """`must_stay` is asked before any block is released. Unless it `is_timed`, a slower choice stays."""
        self._must_stay = must_stay
        self._backend = backend
        self._controller = controller
        self._blocks = blocks
        self._is_timed = is_timed
        self._stages, self._counts = backend.ranks.gather_array([backend.position.stage, len(blocks)])
        self._plain = np.zeros(backend.ranks.size, int)
        self._released = ExitStack()
        self._measuring = ExitStack()
        self._sample_bytes = [0.0] * len(blocks)
        self._is_measuring = False
        self._is_measured = False
        self._ban = NO_BAN
        self._last: Step | None = None
        self._earlier: tuple[BlockChoice, float] | None = None
        """The choice before the one on trial, and its seconds for each sample."""
        self._settled_under: np.ndarray | None = None
        """The budgets at which the search has ended."""
        self.gain: float | None = None
        """The measured speed, as a multiple of that with every block recomputed."""

    @property
    def has_plain_blocks(self) -> bool:
        return bool(self._plain.any())

    @property
    def recomputed_blocks(self) -> int | None:
        """Those of all stages, or None if the model has no checkpointed blocks."""
        _, first_ranks = np.unique(self._stages, return_index=True)
        return int((self._counts - self._plain)[first_ranks].sum()) if self._counts.any() else None

    def before_step(self, step: int) -> None:
        if not (self._counts.any() and self._last):
            return
        budgets = self._controller.budgets_at(step)
        if self.has_plain_blocks and (self._last.peak_bytes > budgets).any():
            self.recompute_all(
                is_failure=bool(np.greater(self._last.peak_bytes, self._last.budget_bytes).any())
            )
        if self._settled_under is not None and (budgets <= _BUDGET_GROWTH * self._settled_under).all():
            return
        if step < self._ban.until_step or not (settled := self._controller.settled):
            return
        if not self._is_measured:
            self._start_measuring()
        elif not self._tries_another(settled, budgets):
            self._settled_under = budgets

    def after_step(self, record: Step) -> None:
        self._last = record
        self._is_measured |= self._is_measuring and record.samples == record.global_batch
        self._is_measuring = False
        self._measuring.close()

    def recompute_all(self, *, is_failure: bool) -> None:
        """After a failure, no block keeps its activations for a while."""
        if is_failure:
            self._ban = self._ban.after_oom(self._controller.step, 0)
        self._earlier = None
        self._settled_under = None
        self.gain = None
        is_held = self._controller.is_held
        choice = BlockChoice(self._controller.micro_batch if is_held else 1, np.zeros_like(self._plain))
        self._apply(choice, "memory", "every checkpointed layer is recomputed again")

    def before_resize(self) -> None:
        """The user's sizes come first. The blocks then get what those leave."""
        self._settled_under = None
        if self.has_plain_blocks:
            self.recompute_all(is_failure=False)

    def close(self) -> None:
        """Leave the blocks as they were given, for good."""
        self._measuring.close()
        self._released.close()
        self._counts = self._plain = np.zeros_like(self._plain)
        self._controller.can_recompute_more = False

    def _tries_another(self, settled: GlobalBatchState, budgets: np.ndarray) -> bool:
        current = BlockChoice(settled.micro_batch, self._plain)
        seconds = {size: settled.search.time(size) / settled.per_rank for size in settled.search.seconds}
        if self._earlier:
            (earlier, earlier_seconds), self._earlier = self._earlier, None
            gain = earlier_seconds / seconds[current.micro_batch]
            if gain < 1 and self._is_timed:
                self._apply(earlier, "speed", "recomputing fewer layers was not faster")
                return False
            self.gain = round(gain * (self.gain or 1), 3)
        is_fixed = self._controller.is_held or self._controller.keeps_sizes
        sizes = (
            [current.micro_batch] if is_fixed else [size for size in seconds if size <= current.micro_batch]
        )
        choice = fastest_choice(current, seconds, self._fitting(settled, sizes, budgets), self._counts)
        if choice:
            self._earlier = current, seconds[current.micro_batch]
            self._apply(choice, "speed", "it has room to recompute fewer layers")
        return bool(choice)

    def _fitting(self, settled: GlobalBatchState, sizes: list[int], budgets: np.ndarray) -> list[BlockChoice]:
        """The ranks of a stage take the same count, as ZeRO 3 needs."""
        rank = self._backend.ranks.rank
        model = settled.ranks[self._controller.measurer.buckets.of_rank[rank]]
        own = [
            most_plain_blocks(self._sample_bytes, self._plain[rank], model, size, budgets[rank])
            for size in sizes
        ]
        stages = self._stages.astype(int)
        choices = []
        for size, by_rank in zip(sizes, self._backend.ranks.gather_array(own), strict=True):
            by_stage = np.full(stages.max() + 1, math.inf)
            np.minimum.at(by_stage, stages, by_rank)
            choices.append(BlockChoice(size, by_stage[stages].astype(int)))
        return choices

    def _apply(self, choice: BlockChoice, reason: str, message: str) -> None:
        self._released.close()
        self._plain = choice.plain
        for block in self._blocks[: choice.plain[self._backend.ranks.rank]]:
            block.release(self._released)
        self._controller.can_recompute_more = self.has_plain_blocks
        self._backend.forget_path()
        self._backend.resize(self._controller.start_again(choice.micro_batch, reason, message))

    def _start_measuring(self) -> None:
        if any(self._backend.ranks.gather([self._must_stay()])[0]):
            self.close()
            return
        self._is_measuring = True
        self._backend.resize(self._backend.sizes)  # The replay of a CUDA graph would hide the blocks.
        meter = make_meter(self._backend.device)
        for number, block in enumerate(self._blocks):
            block.watch(self._measuring, partial(self._measuring_block, meter, number))

    @contextmanager
    def _measuring_block(self, meter: Meter, number: int) -> Iterator[None]:
        """A block that has just been recomputed holds its activations. PyTorch may end that by raising."""
        before = meter.allocated_bytes()
        try:
            yield
        finally:
            sample_bytes = (meter.allocated_bytes() - before) / self._backend.sizes.micro_batch
            self._sample_bytes[number] = max(self._sample_bytes[number], sample_bytes)
