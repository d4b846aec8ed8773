"""Settling a step's grouping together with its speed-ups."""

from collections.abc import Collection, Sequence
from typing import Protocol

import numpy as np

from dsbatch.monitor.controller import Controller
from dsbatch.monitor.oom import Unproven
from dsbatch.policy.by_tokens import SampleLengths
from dsbatch.policy.regrouping import Grouping, GroupingRules
from dsbatch.policy.shape_model import Load, packed_load
from dsbatch.policy.speedups import NAMES, NO_SPEEDUPS, SpeedupOffer, Speedups


class StepSpeedups(Protocol):
    """An engine's side of the speed-ups. `SpeedupControl` documents the calls."""

    loads: Sequence[Load]

    @property
    def notes(self) -> list[str]: ...

    def offer(self, step: int, allowed: Collection[str]) -> SpeedupOffer: ...

    def choose(self, choice: Speedups, most_tokens: int) -> bool: ...

    def takes_the_blame(self, finding: Unproven) -> bool: ...

    def turn_off(self) -> None: ...


def choose_grouping(
    controller: Controller,
    speedups: StepSpeedups | None,
    lengths: np.ndarray,
    rules: GroupingRules,
    rank: int,
    allowed: Collection[str] = NAMES,
) -> Grouping:
    """Call it on all ranks, each with its data-parallel `rank`. It leaves `speedups` ready for the step."""
    while True:
        offer = NO_SPEEDUPS
        if speedups:
            offer = speedups.offer(controller.step, allowed)
        strategy = controller.after_loading(SampleLengths(lengths, rules, offer))
        grouping = strategy.grouping
        assert grouping and strategy.speedups is not None
        if not speedups:
            return grouping
        most_tokens = max(load.tokens for lane in grouping.loads() for load in lane)
        if speedups.choose(strategy.speedups, int(most_tokens)):
            # A placeholder is a sample too, whose length this rank does not know yet.
            groups = (lengths[group].clip(1) if group else None for group in grouping.micro_batches(rank))
            speedups.loads = [_load_of(group, grouping.is_packed) for group in groups]
            return grouping


def _load_of(lengths: np.ndarray | None, is_packed: bool) -> Load:
    if lengths is None:
        return Load(0, 0)
    return packed_load(lengths) if is_packed else Load(len(lengths) * lengths.max(), lengths.max())
