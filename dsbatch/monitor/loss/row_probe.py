"""Telling a sum from a mean by the loss of some of a batch's rows, where the graph leaves that open."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from dsbatch.data.rows import rows_of
from dsbatch.device.collectives import RankGroup
from dsbatch.monitor.loss.reading import LossReader
from dsbatch.policy import loss_kinds
from dsbatch.policy.loss_laws import (
    DIVISOR,
    KNOWN,
    NOTHING,
    SAMPLES,
    UNKNOWN,
    Count,
    Law,
    LossReading,
    PartReading,
    Split,
    Tolerance,
    laws_by_values,
    laws_that_fit,
    obstacle_in,
)

_CALLS = 6
_UNKNOWN_SUM = (
    "the loss is a sum of values that dsbatch does not know, and could not check on parts of a batch"
)


class ProbeResult(NamedTuple):
    laws: Sequence[Law] = ()
    """By part."""
    undecided: Sequence[int] = ()
    """The parts whose values were too small to tell a sum from a mean."""
    obstacle: str | None = None


class RowProbe:
    """Make it, and call `result`, on all ranks."""

    def __init__(self, reader: LossReader, *, may_cut: bool = True) -> None:
        """A batch that may not be cut, or cannot be, is taken whole. It then shows only its graph."""
        self._reader, self.may_cut = reader, may_cut
        self._readings: list[LossReading] = []
        self._splits: list[Split] = []
        self._reads_the_batch = False

    def calls(
        self, batch: Any, count: int, loss_of: Callable[[Any], torch.Tensor]
    ) -> list[Callable[[], None]]:
        """All ranks get equally many."""
        self._readings, self._splits = [], []
        has_rows = self.may_cut and rows_of(batch, count, [0]) is not None

        def call(rows: list[int]) -> None:
            piece, samples = (rows_of(batch, count, rows), len(rows)) if has_rows else (batch, count)
            tail = self._reader.read(loss_of(piece), piece, samples)
            self._reads_the_batch |= tail.others_read_the_batch()
            self._readings.append(tail.kept.full_reading(piece, samples))
            if has_rows and len(self._readings) % 3 == 0:
                self._splits.append(Split(*self._readings[-3:]))

        return [partial(call, rows) for rows in _groups_of_rows(count)]

    def result(self, ranks: RankGroup, form: Hashable, tolerance: Tolerance | None) -> ProbeResult | None:
        """None if a call has failed. `form` is that of the loss in the step itself."""
        gathered = ranks.gather_objects((self._readings, self._splits, self._reads_the_batch))
        readings = [reading for own, _, _ in gathered for reading in own if not reading.is_void]
        splits = [split for _, own, _ in gathered for split in own if not any(each.is_void for each in split)]
        if not readings or any(0 < len(own) < _CALLS for own, _, _ in gathered):
            return None
        if obstacle := obstacle_in(readings, form):
            return ProbeResult(obstacle=obstacle)
        laws, undecided = [], []
        for number, part in enumerate(readings[0].parts):
            counts = [DIVISOR, *part.amounts, NOTHING] if splits else counts_by_graph(part)
            standing = laws_by_values(laws_that_fit(readings, number, counts), splits, number, tolerance)
            if not standing:
                return ProbeResult(obstacle=self._why_none_stands(has_splits=bool(splits)))
            sums = [law for law in standing if law.count == NOTHING]
            if sums and len(standing) > 1:
                undecided.append(number)
                # Until there are values, go by the graph. A sum over the weights alone is a constant.
                is_sum = part.scales[0].reduction == "sum" and not _has_a_divisor(readings, number)
                standing = sums if is_sum and any(reads for _, _, reads in gathered) else standing
            laws.append(standing[0])
        return ProbeResult(laws, undecided)

    def _why_none_stands(self, *, has_splits: bool) -> str:
        if self._reader.kind == "token_mean":
            return loss_kinds.NO_LABELS
        return loss_kinds.OTHER_VALUES if has_splits else _UNKNOWN_SUM


def counts_by_graph(part: PartReading) -> list[Count]:
    """The counts to try where there are no values to compare. An unreadable loss is a mean, by contract."""
    scale = part.scales[0]
    if scale.source not in (KNOWN, UNKNOWN):
        return [*part.label_counts, SAMPLES, NOTHING]
    if scale.reduction == "mean" or (scale.reduction == "sum" and scale.divisor != 1):
        return [DIVISOR]
    if scale.reduction == "sum":
        return [NOTHING] if scale.source == KNOWN else []
    return [*part.label_counts, SAMPLES]


def _has_a_divisor(readings: Sequence[LossReading], part: int) -> bool:
    """True if the part is divided by a number that depends on the batch."""
    return len({reading.parts[part].amount(DIVISOR) for reading in readings}) > 1


def _groups_of_rows(count: int) -> list[list[int]]:
    """Twice: two groups, and both together. Lone rows are avoided, as code with `squeeze` fails on them."""
    rows = list(range(count)) if count > 1 else [0, 0]
    least = 2 if count >= 4 else 1
    third = max(least, count // 3)
    return [
        rows[:third],
        rows[third:],
        rows,
        rows[:1] * least,
        rows[-least:],
        rows[:1] * least + rows[-least:],
    ]
