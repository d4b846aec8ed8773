"""A pure model of peak memory over what a micro-batch holds: its padded tokens, and its padded length.

A peak is the maximum over several phases, each of the form `fixed + a × tokens + b × tokens × length`, where
the last term is attention's. None of the three is known, but none is negative. So a micro-batch with at most
r times the tokens of a measured one, and at most r times its tokens × length, needs at most r times its
memory, for any r ≥ 1. The model keeps measurements, and predicts by the lowest such bound. It therefore errs
on the high side for a shape unlike any that has run, and no longer once one has.

A measurement with other speed-ups counts too, plus the most that the difference can cost.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np

from dsbatch.policy.headroom import HEADROOM_TO_STAY, HEADROOM_TO_SWITCH
from dsbatch.policy.speedups import NO_SPEEDUPS, QUARTERS, SpeedupOffer, Speedups

_MOST_GROWTH_BY_TREND = 1.25
"""If most of the memory is fixed, the bound allows almost no growth, so the measured trend counts."""
_NOISE = 0.01
"""What a measurement may miss, as a fraction of the resting memory."""
_MARGIN_DECAY = 0.99
_CELLS_PER_DOUBLING = 2


class Load(NamedTuple):
    tokens: float
    """Samples × padded length."""
    length: float


def packed_load(lengths: np.ndarray) -> Load:
    """The load of samples with no padding. Its length is the one at which attention would need as much."""
    tokens = int(lengths.sum())
    return Load(tokens, float(np.square(lengths, dtype=float).sum() / tokens))


class _Measured(NamedTuple):
    speedups: Speedups
    load: Load
    working_bytes: np.ndarray
    """The peak above the resting memory, by rank."""


@dataclass(frozen=True, eq=False)
class ShapeModel:
    """Its arrays have an entry for each rank, or in a large job for each of `RankBuckets`."""

    stages: np.ndarray
    """Ranks of one stage need the same working memory for the same load."""
    resting_bytes: np.ndarray
    margin_bytes: np.ndarray | float = 0.0
    """By how much recent peaks have exceeded their bound, through fragments, a leak or a steeper growth."""
    speedups: Speedups = Speedups()  # noqa: RUF009
    """Those that the model learns and predicts for."""
    offer: SpeedupOffer = NO_SPEEDUPS
    _measured: Mapping[tuple[Speedups, int, int], _Measured] = field(default_factory=dict)
    _extremes: Mapping[Speedups, tuple[_Measured, _Measured]] = field(default_factory=dict)
    """The fullest micro-batches of the step with the lowest peak, and of that with the most tokens."""

    @property
    def can_predict(self) -> bool:
        """False if each measured step has saved memory in a way that `speedups` do not."""
        return bool(self._usable)

    def after_step(
        self,
        lanes: Sequence[Sequence[Load]],
        peak_bytes: np.ndarray,
        held_bytes: np.ndarray,
        in_flight: int = 1,
        unseen_bytes: float = 0,
    ) -> "ShapeModel":
        """Learn from a step in which some rank ran each of `lanes`, a sequence of micro-batches.

        Args:
            held_bytes: what the ranks held when the step began.
            in_flight: the micro-batches that a pipeline's first stage holds at once.
            unseen_bytes: what other steps need besides, such as gradients if this one had no accumulation.
        """
        resting = np.minimum(self.resting_bytes, held_bytes)
        working, margin = peak_bytes - resting, self.margin_bytes * _MARGIN_DECAY
        if self.can_predict:
            # A peak that the rank already had at the start is an earlier step's heap, and says nothing.
            is_own = peak_bytes > held_bytes + _NOISE * resting
            margin = np.maximum(margin, is_own * (working - self._bound(set(chain(*lanes)))))
        by_stage = np.zeros(self.stages.max() + 1)
        np.maximum.at(by_stage, self.stages, working + _NOISE * resting + unseen_bytes)
        working, measured = by_stage[self.stages], dict(self._measured)
        loads = sorted({load for lane in lanes for load in mean_in_flight(lane, in_flight)})
        for load in loads:
            cell = self.speedups, _cell_of(load.tokens), _cell_of(load.length)
            old = measured.get(cell)
            if not old or load.tokens / working.max() >= old.load.tokens / old.working_bytes.max():
                measured[cell] = _Measured(self.speedups, load, working)
        steps = *self._extremes.get(self.speedups, ()), _Measured(self.speedups, loads[-1], working)
        extremes = (
            min(steps, key=lambda each: each.working_bytes.max()),
            max(steps, key=lambda each: each.load),
        )
        return replace(
            self,
            resting_bytes=resting,
            margin_bytes=margin,
            _measured=measured,
            _extremes={**self._extremes, self.speedups: extremes},
        )

    def peak_bytes(self, loads: set[Load]) -> np.ndarray:
        """A bound on the peak of a step with these loads."""
        bound: np.ndarray = self.resting_bytes + self.margin_bytes + self._bound(loads)
        return bound

    def fitting_tokens(self, lengths: np.ndarray, budgets: Sequence[int]) -> np.ndarray:
        """For each padded length, the most tokens that are known to fit in a micro-batch."""
        tokens, known_lengths, working = self._table
        room, fixed = np.array(budgets) - self.resting_bytes - self.margin_bytes, self._fixed_bytes()
        fixed = np.minimum(fixed, 0.99 * working)
        to_grow, to_stay = (
            ((room + headroom * fixed) / ((1 + headroom) * working)).min(axis=1)
            for headroom in (HEADROOM_TO_SWITCH, HEADROOM_TO_STAY)
        )
        by_trend = ((room - fixed) / ((1 + HEADROOM_TO_SWITCH) * (working - fixed))).min(axis=1)
        growth = np.maximum(to_grow, by_trend.clip(1, _MOST_GROWTH_BY_TREND)) * (to_stay >= 1)
        fitting: np.ndarray = (growth * tokens * np.minimum(1, known_lengths / lengths[:, None])).max(axis=1)
        return fitting

    def fits(self, loads: set[Load], budgets: Sequence[int]) -> bool:
        """True if all these micro-batches are known to fit."""
        tokens, lengths = np.array(list(loads)).T
        return self.can_predict and bool((tokens <= self.fitting_tokens(lengths, budgets)).all())

    def _fixed_bytes(self) -> np.ndarray | float:
        """An estimate of the working memory that no shape changes, such as gradients."""
        if self.speedups not in self._extremes:
            return 0
        low, high = self._extremes[self.speedups]
        if high.load.tokens < 1.15 * low.load.tokens:
            return 0
        slope = (high.working_bytes - low.working_bytes).clip(0) / (high.load.tokens - low.load.tokens)
        fixed: np.ndarray = (low.working_bytes - slope * low.load.tokens).clip(0)
        return fixed

    def _bound(self, loads: set[Load]) -> np.ndarray:
        tokens, lengths, working = self._table
        asked = np.array(list(loads))
        ratios = (asked[:, :1] / tokens * np.maximum(1, asked[:, 1:] / lengths)).clip(1)
        bound: np.ndarray = (ratios[..., None] * working).min(axis=1).max(axis=0)
        return bound

    @cached_property
    def _usable(self) -> list[_Measured]:
        asked = self.speedups
        return [
            measured
            for measured in self._measured.values()
            if measured.speedups.chunks_loss <= asked.chunks_loss and measured.speedups.packs <= asked.packs
        ]

    @cached_property
    def _table(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        speedups, loads, working = (np.array(column, float) for column in zip(*self._usable, strict=True))
        tokens, lengths = loads.T
        return tokens, lengths, _bounded_bytes(self.offer, self.speedups, speedups, loads, working)


def _bounded_bytes(
    offer: SpeedupOffer, asked: Speedups, measured: np.ndarray, loads: np.ndarray, working_bytes: np.ndarray
) -> np.ndarray:
    """The most that measured micro-batches would have needed with the `asked` speed-ups.

    Args:
        measured: a row of `Speedups` for each measurement.
        loads: a row of tokens and length for each.
        working_bytes: a row for each, by rank.
    """
    layers, chunks, _, reductions, quarters = (np.array(asked) - measured).clip(0).T
    tokens, lengths = loads.T
    layer = offer.layer_memory
    scale = (tokens / layer.tokens * np.maximum(1, lengths / layer.length)).clip(1)
    added = (
        layers * scale * layer.saved_bytes
        + chunks * offer.head_bytes
        + reductions * offer.gradient_bytes
        + quarters / QUARTERS * offer.weight_bytes
    )
    # Recomputing a layer holds its activations, so an unmeasured one needs at most the working memory.
    unmeasured = np.minimum(layers, max(0, asked.plain_layers - offer.measured_layers))
    unmeasured_bytes = working_bytes
    if asked.chunks_loss and asked.plain_layers == 1:
        # The last layer is held in backward anyway. If it is plain, it also overlaps with the loss.
        unmeasured_bytes = np.minimum(working_bytes, offer.chunk_bytes)
    bound: np.ndarray = working_bytes + unmeasured[:, None] * unmeasured_bytes + added[:, None]
    return bound


def _cell_of(value: float) -> int:
    return round(_CELLS_PER_DOUBLING * math.log2(value))


def mean_in_flight(loads: Sequence[Load], in_flight: int) -> set[Load]:
    """What a step is known to have held, per micro-batch, if that many were in flight at once."""
    windows = (loads[first : first + in_flight] for first in range(max(1, len(loads) - in_flight + 1)))
    sums = ((sum(x.tokens for x in window), sum(x.tokens * x.length for x in window)) for window in windows)
    return {Load(tokens / in_flight, squares / tokens) for tokens, squares in sums}
