"""Loss weights that give the gradient of the whole global batch, for a loop that has no `weight_fn`.

A micro-batch's weight is its share of what the loss's mean divides by, which the graph shows only after
forward. So the weights are predicted, from the samples or from a count over the batches, and all ranks
confirm them before the update. After a wrong prediction a better count is chosen, and the step runs again.
A job's first step may thus run more than once, and later steps seldom do.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from dsbatch.data.batch_source import StepBatches
from dsbatch.device.host_copies import HostCopies
from dsbatch.models.batch_norm import has_batch_norm
from dsbatch.monitor.backend import SteppingBackend
from dsbatch.monitor.loss.counts import amount_of
from dsbatch.monitor.loss.reading import KeptLoss, LossReader, Part
from dsbatch.monitor.loss.row_probe import ProbeResult, RowProbe, counts_by_graph
from dsbatch.monitor.oom import DroppedStep, Unproven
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
    are_equal,
    laws_that_fit,
    obstacle_in,
)

RUNS_TWICE = (
    "The loss is a mean over a number that dsbatch cannot count in a batch, so a step runs twice to get its "
    "weights. A weight_fn, or a job's loss_weight, that returns that number avoids this."
)
PROBE_FAILS = "the loss fails when dsbatch computes it for a check"
_MOST_ATTEMPTS = 8
_GROWTH = 10
"""A part that was too small to judge is probed again when it is this many times as large."""
_PROBE_GROWTH = 4
"""A loss is probed again after that many times as many steps, as a mask may at first hide nothing."""
_CLASSES_PER_SAMPLE = 16
"""In-batch negatives have up to about this many classes for each sample of the step's micro-batches."""


class OtherWeights(Unproven):
    """The step must run again, at the same sizes."""


class _Divisor(NamedTuple):
    """What one part of one micro-batch's loss was divided by."""

    number: float
    has_value: bool


class LossWeigher:
    """Make the same calls on all ranks: `prepare`, then `weighted` or `probes`, and then `confirm`."""

    def __init__(self, backend: SteppingBackend, loss_kind: str) -> None:
        self._backend, self._ranks = backend, backend.ranks
        self._kind = "auto" if loss_kind == "as_loaded" else loss_kind
        self._reader = LossReader(self._kind)
        [has_norms] = self._ranks.gather([has_batch_norm(backend.module.modules())])
        self._reader.mixing.has_grouped_norms = any(has_norms)
        self._host_copies = HostCopies(backend.device)
        self.obstacle: str | None = None
        """Why the loss depends on the grouping, as a clause. From then on this object has no more use."""
        self.was_a_sum = False
        """True if the loss was a sum when its laws were last known."""
        self._probe: RowProbe | None = None
        self._telling: dict[tuple[int, ...], int] = {}
        """The micro-batch that is best to probe, under the sizes of the last attempt's micro-batches."""
        self._undecided: Sequence[int] = ()
        self._sizes_probed: list[float] = []
        """By part, its largest value in the step of the last probe."""
        self._unpredicted_steps = 0
        self._form: Hashable = None
        self._laws: list[Law] = []
        self._predictors: list[Count] = []
        """By part, the count that gives the weights."""
        self._parts: Sequence[Part] = ()
        self._measured: dict[tuple[int, ...], list[list[_Divisor]]] = {}
        """The divisors of the step's last attempt by part and micro-batch, under its micro-batches' sizes."""
        self._precision = 0.0
        self._attempts = 0
        self._steps = 0
        self._next_probe = math.inf
        """From that step on, a micro-batch of several samples starts another probe."""

    @property
    def runs_twice(self) -> bool:
        """True if no count predicts the divisors. In one such step, the replay may have got other data."""
        return self._unpredicted_steps > 1

    @property
    def is_settled(self) -> bool:
        """True if the coming step is unlikely to run again."""
        return bool(self._laws) and not self.runs_twice and self._steps < self._next_probe

    @property
    def counts(self) -> list[Count]:
        return [law.count for law in self._laws]

    def prepare(self, data: StepBatches, *, is_as_loaded: bool) -> StepBatches:
        """Predict the attempt's weights. That may load all its micro-batches."""
        self._is_as_loaded = is_as_loaded
        self._samples = tuple(
            count if weight else 0 for count, weight in zip(data.counts, data.weights, strict=True)
        )
        self._counts, self._sample_weights = data.counts, data.weights
        self._kept: dict[int, KeptLoss] = {}
        self._amounts = [list(map(float, self._samples)) for _ in self._laws]
        self._weights = [self._sample_weights for _ in self._laws]
        if not self.wants_probe and (self._measured or set(self._predictors) - {SAMPLES, NOTHING}):
            batches = list(data.batches) if self._backend.takes_data else []
            self._count(batches if self._backend.has_loss else [])
            data = data._replace(batches=iter(batches))
        for part, law in enumerate(self._laws):
            if law.count == NOTHING:
                micro_batches = len(data.counts) * self._backend.sizes.data_parallel
                self._weights[part] = [micro_batches if count else 0 for count in self._samples]
        return data

    def weighted(self, number: int, loss: torch.Tensor, batch: Any) -> torch.Tensor:
        """The loss of that micro-batch, ready for backward."""
        tail = self._reader.read(loss, batch, self._counts[number])
        self._kept[number] = tail.kept.copied(self._host_copies.of)
        if len(tail.kept.parts) == len(self._weights):
            return tail.weighted([float(weights[number]) for weights in self._weights])
        return tail.weighted([self.mean_weight(number)] * len(tail.kept.parts))

    def mean_weight(self, number: int) -> float:
        """The micro-batch's weight in a mean over the step, as for a metric."""
        is_mean = self._laws and self._laws[0].count != NOTHING
        return float(self._weights[0][number] if is_mean else self._sample_weights[number])

    @property
    def wants_probe(self) -> bool:
        """True if the coming attempt is only for `probes`."""
        return self._probe is not None

    @property
    def probed_number(self) -> int:
        """The micro-batch to give to `probes`."""
        return self._telling.get(self._samples, self._samples.index(max(self._samples)))

    def probes(
        self, batch: Any, loss_of: Callable[[Any], torch.Tensor], *, may_cut: bool = True
    ) -> list[Callable[[], None]]:
        """Calls that compute the loss of some rows of the batch. All ranks get equally many."""
        assert self._probe
        self._probe.may_cut &= may_cut
        return self._probe.calls(batch, self._counts[self.probed_number], loss_of)

    def probe_whole_batches(self) -> bool:
        """Call it when an attempt has failed. True if that was a probe of rows, which is now given up."""
        if not self._probe or not self._probe.may_cut:
            return False
        self._probe = RowProbe(self._reader, may_cut=False)
        return True

    def confirm(self) -> None:
        """Raise `DroppedStep` on all ranks unless the attempt's gradient is the right one."""
        if self._probe:
            self._learn_from(self._probe)
            is_right = False
        else:
            self._host_copies.wait()
            readings = {number: self._reading(number) for number in self._kept if self._samples[number]}
            is_right = bool(self._laws and self._are_as_predicted(readings)) or self._learn(readings)
        self._attempts = 0 if is_right else self._attempts + 1
        self._steps += is_right
        if self._attempts > _MOST_ATTEMPTS:
            self.obstacle = "the loss divides by other numbers each time that it runs on the same batches"
        if not is_right:
            raise DroppedStep(0, OtherWeights())

    def _reading(self, number: int) -> LossReading:
        kept = self._kept[number]
        if len(kept.parts) != len(self._laws):
            return kept.reading([{SAMPLES: self._samples[number]}] * len(kept.parts))
        pairs = zip(self._laws, self._amounts, strict=True)
        return kept.reading(
            [{SAMPLES: self._samples[number], law.count: amounts[number]} for law, amounts in pairs]
        )

    def _are_as_predicted(self, readings: dict[int, LossReading]) -> bool:
        """The quick check: each number of `_constants` must be the same in all the step's micro-batches."""
        is_usual = not any(reading.obstacle for reading in readings.values())
        is_usual &= not any(map(self._can_tell_more, readings.values()))
        is_usual &= all(reading.form == self._form or reading.is_void for reading in readings.values())
        precision = max((reading.precision for reading in readings.values()), default=0.0)
        columns = self._constants(readings if is_usual else {})
        is_usual &= all(are_equal(column, precision) for column in columns)
        firsts = [column[0] if column else math.nan for column in columns]
        usual, precisions, *by_rank = self._ranks.gather([is_usual, precision, *firsts])
        return all(usual) and all(
            are_equal([each for each in column if not math.isnan(each)], max(precisions))
            for column in by_rank
        )

    def _constants(self, readings: dict[int, LossReading]) -> list[list[float]]:
        """By micro-batch, each term's constant and each part's divisor over its prediction."""
        columns: list[list[float]] = []
        for part, law in enumerate(self._laws):
            rows = [law.constants_in(reading, part) for reading in readings.values() if not reading.is_void]
            columns += [[row[term] for row in rows if row] for term in range(len(law.trends))]
            if law.count == DIVISOR:
                divisors = [_divisor_of(reading, part) for reading in readings.values()]
                columns.append(_ratios(divisors, [self._amounts[part][number] for number in readings]))
        return columns

    def _learn(self, readings: dict[int, LossReading]) -> bool:
        """Decide from all ranks' readings how to go on. True if this attempt can stand."""
        gathered = [each for own in self._ranks.gather_objects(list(readings.values())) for each in own]
        everyone = [reading for reading in gathered if not reading.is_void]
        scales = (scale for reading in everyone for part in reading.parts for scale in part.scales)
        if not everyone or not all(math.isfinite(scale.factor) for scale in scales):
            return True  # The loss is 0 or has diverged, whatever its weights.
        self.obstacle = obstacle_in(everyone, everyone[0].form)
        self._precision = max(reading.precision for reading in everyone)
        is_new = everyone[0].form != self._form or any(map(self._can_tell_more, everyone))
        is_by_samples = set(self._predictors) <= {SAMPLES}
        if not self.obstacle and is_new:
            self._start_with(everyone)
        elif not self.obstacle and not self._laws_hold_in(everyone):
            self.obstacle = loss_kinds.OTHER_SCALES
        if self.obstacle:
            return self._is_as_loaded and is_by_samples and not self.was_a_sum
        parts = range(len(everyone[0].parts))
        if (
            is_new
            and is_by_samples
            and self._laws
            and all(self._is_by_samples(gathered, part) for part in parts)
        ):
            return True
        self._keep_for_the_replay(readings, parts)
        return False

    def _keep_for_the_replay(self, readings: dict[int, LossReading], parts: range) -> None:
        with_a_loss = [number for number, reading in readings.items() if not reading.is_void]
        self._parts = self._kept[with_a_loss[0]].parts if with_a_loss else ()
        by_number = [readings.get(number) for number in range(len(self._samples))]
        self._measured = {self._samples: [[_divisor_of(each, part) for each in by_number] for part in parts]}

        def tells(number: int) -> tuple[bool, float]:
            return self._samples[number] > 1, _size(readings[number].parts[-1])

        self._telling = {self._samples: max(with_a_loss, key=tells)} if with_a_loss else {}

    def _can_tell_more(self, reading: LossReading) -> bool:
        """True if a probe is due, or if the last one had a part that was much smaller than it is now."""
        if self._steps >= self._next_probe and reading.parts[0].amounts[SAMPLES] > 1:
            return True
        if not self._undecided or reading.form != self._form:
            return False
        noise = 2 * self._backend.loss_tolerance.of_size * sum(map(_size, reading.parts))
        return any(
            _size(reading.parts[part]) > max(noise, _GROWTH * self._sizes_probed[part])
            for part in self._undecided
        )

    def _start_with(self, readings: Sequence[LossReading]) -> None:
        """Take the laws of a new form from its graph, or ask for a probe where the graph leaves them open."""
        self._form, parts = readings[0].form, readings[0].parts
        self._take([])
        self._undecided, self._next_probe = (), math.inf
        may_have_negatives = not self._is_as_loaded and all(map(self._may_have_negatives, readings))
        if may_have_negatives or not all(map(_is_plain, parts)):
            self._probe = RowProbe(self._reader)
            if all(reading.parts[0].amounts[SAMPLES] == 1 for reading in readings):
                self._next_probe = 0
            elif any(scale.source == UNKNOWN for part in parts for scale in part.scales):
                self._next_probe = _PROBE_GROWTH * max(1, self._steps)
            self._sizes_probed = [
                max(_size(each.parts[part]) for each in readings) for part in range(len(parts))
            ]
            return
        fitting = [
            laws_that_fit(readings, number, counts_by_graph(part)) for number, part in enumerate(parts)
        ]
        if all(fitting):
            self._take([laws[0] for laws in fitting])
        else:
            self.obstacle = loss_kinds.OTHER_SCALES

    def _learn_from(self, probe: RowProbe) -> None:
        tolerance = self._backend.loss_tolerance if self._kind == "auto" else None
        result = probe.result(self._ranks, self._form, tolerance)
        if not result and self.probe_whole_batches():
            return
        self._probe = None
        result = result or ProbeResult(obstacle=PROBE_FAILS)
        self.obstacle, self._undecided = result.obstacle, result.undecided
        self._take(list(result.laws))

    def _take(self, laws: list[Law]) -> None:
        self._laws = laws
        self._predictors = [SAMPLES if law.count == DIVISOR else law.count for law in laws]
        if laws:
            self.was_a_sum = laws[0].count == NOTHING

    def _laws_hold_in(self, readings: Sequence[LossReading]) -> bool:
        for part, law in enumerate(self._laws):
            rows = filter(None, (law.constants_in(reading, part) for reading in readings))
            if not all(are_equal(column, self._precision) for column in zip(*rows, strict=True)):
                return False
        return True

    def _is_by_samples(self, readings: Sequence[LossReading], part: int) -> bool:
        if self._laws[part].count != DIVISOR:
            return self._laws[part].count == SAMPLES
        divisors = [_divisor_of(reading, part) for reading in readings]
        ratios = _ratios(divisors, [reading.parts[0].amounts[SAMPLES] for reading in readings])
        return are_equal(ratios, self._precision)

    def _may_have_negatives(self, reading: LossReading) -> bool:
        """True if a cross-entropy's classes could be the samples of its batch."""
        samples = reading.parts[0].amounts[SAMPLES]
        most = _CLASSES_PER_SAMPLE * samples * self._backend.sizes.data_parallel
        return any(0 < part.classes <= most and part.classes % samples == 0 for part in reading.parts)

    def _count(self, batches: Sequence[Any]) -> None:
        """Weigh the micro-batches by the predictors, or by the divisors that the last attempt showed."""
        measured = None
        if self._measured:
            measured = self._measured.get(self._samples)
            self._measured = {}
            measured = measured if all(self._ranks.gather([measured is not None])[0]) else None
        for part, law in enumerate(self._laws):
            if measured and law.count == DIVISOR and not self._find_predictor(part, batches, measured[part]):
                self._amounts[part] = [divisor.number for divisor in measured[part]]
            elif batches:
                self._amounts[part] = self._amounts_of(self._predictors[part], part, batches)
        own = [sum(amounts) if batches else 0 for amounts in self._amounts]
        with_loss, *totals = self._ranks.gather([bool(batches), *own])
        for part, total in enumerate(map(sum, totals)):
            if math.isfinite(total):
                mean = total / sum(with_loss) / len(self._samples)
                self._weights[part] = [
                    amount / mean if amount and mean else 0.0 for amount in self._amounts[part]
                ]
            else:  # A batch lacks what is counted.
                self._amounts[part] = list(map(float, self._samples))

    def _find_predictor(self, part: int, batches: Sequence[Any], divisors: list[_Divisor]) -> bool:
        """Look for a count that is proportional to the divisors on all ranks."""
        own = None
        if batches and self._parts:
            counts = [SAMPLES, *self._parts[part].candidates(batches[0])]
            own = {count: _ratios(divisors, self._amounts_of(count, part, batches)) for count in counts}
        by_rank = list(filter(None, self._ranks.gather_objects(own)))
        for count in by_rank[0] if by_rank else ():
            if are_equal(
                [ratio for ratios in by_rank for ratio in ratios.get(count, [math.nan])], self._precision
            ):
                self._predictors[part] = count
                return True
        self._predictors[part] = SAMPLES
        self._unpredicted_steps += 1
        return False

    def _amounts_of(self, count: Count, part: int, batches: Sequence[Any]) -> list[float]:
        class_weights = self._parts[part].class_weights if len(self._parts) > part else None
        pairs = zip(batches, self._samples, strict=True)
        return [
            amount_of(count, batch, samples, class_weights) if samples else 0.0 for batch, samples in pairs
        ]


def _size(part: PartReading) -> float:
    return abs(part.value) if math.isfinite(part.value) else 0.0


def _is_plain(part: PartReading) -> bool:
    """True if the graph alone, or the user, says whether the part is a mean or a sum."""
    return all(
        (scale.source == KNOWN and not scale.has_operands) or scale.source in ("sample_mean", "sum")
        for scale in part.scales
    )


def _divisor_of(reading: LossReading | None, part: int) -> _Divisor:
    if reading is None or reading.is_void:
        return _Divisor(0.0, False)
    own = reading.parts[part]
    return _Divisor(own.amount(DIVISOR), own.value != 0 and not math.isnan(own.value))


def _ratios(divisors: Sequence[_Divisor], amounts: Sequence[float]) -> list[float]:
    """Each divisor over its amount. A micro-batch with nothing to count has no ratio, if it has no loss."""
    return [
        divisor.number / amount if amount else math.inf
        for divisor, amount in zip(divisors, amounts, strict=True)
        if amount or divisor.has_value
    ]
