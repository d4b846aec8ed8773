"""Proving how a Trainer's loss combines its samples, and checking that in each regrouped micro-batch.

The laws come from the graphs of a step that ran as loaded, and of a probe: a few samples alone and in pairs,
with no dropout and no backward. The probe's values can refute a law that the graphs allow.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from dsbatch.data.counts import amount_of
from dsbatch.integrations.deepspeed.guard import tolerance_of
from dsbatch.integrations.transformers.backend import TrainerBackend, TrainerBatch
from dsbatch.integrations.transformers.loading import LoadedBatch
from dsbatch.integrations.transformers.samples import OtherBatch, StepSamples
from dsbatch.monitor.loss.reading import OPAQUE, KeptLoss, LossReader, LossTail
from dsbatch.monitor.oom import DroppedStep, Unproven, vote
from dsbatch.policy import loss_kinds
from dsbatch.policy.loss_laws import (
    KNOWN,
    NOTHING,
    SAMPLES,
    Law,
    LossReading,
    Split,
    Tolerance,
    laws_by_values,
    laws_that_fit,
)

_CONTRAST = 1.25
"""Two lengths must differ by this ratio to show what padding does."""
_PROBE_GROWTH = 4
"""The values are compared again after that many times as many steps, as a dependence may start at 0."""
_LATER_TOLERANCE = 3
"""Rounding in half precision must not refute, in one of many probes, what the first has allowed."""
_SEVERAL_BACKWARDS = "training_step does not call backward exactly once"


class OtherLoss(Unproven):
    """The loss is not the one that was proven."""


class Refuted(Unproven):
    """The loss depends on the grouping, or cannot be shown not to. That is final."""


class _Sample(NamedTuple):
    length: float
    targets: int
    shifted_targets: int


class LossProof:
    """Make it, and call its methods, on all ranks."""

    def __init__(self, backend: TrainerBackend, loss_kind: str) -> None:
        self._backend, self._kind = backend, loss_kind
        self.reader = LossReader(loss_kind)
        self.laws: list[Law] = []
        """By part of the loss. It is empty until `update` has proven them."""
        self.form: tuple[object, ...] = ()
        self._class_weights: list[torch.Tensor | None] = []
        self._probed_weights: list[torch.Tensor | None] = []
        self._as_loaded: list[LossReading] = []
        """All ranks' readings of the latest step that was read as loaded."""
        self._steps = self._next_probe = 0
        self._contrasts = np.zeros(2, bool)
        self._probed_samples: type | None = None

    @property
    def wants_a_loaded_step(self) -> bool:
        return not self.laws and not self._as_loaded

    def forget(self) -> None:
        """After `OtherLoss`: the loss must be read as loaded, and probed, again."""
        self.laws, self._as_loaded = [], []
        if self._kind == "approximate":
            self.reader = LossReader(OPAQUE)

    def amounts(self, inputs: object, samples: int) -> list[float]:
        """By part, what the loss of such a batch divides by."""
        pairs = zip(self.laws, self._class_weights, strict=True)
        return [amount_of(law.count, inputs, samples, weights) for law, weights in pairs]

    def obstacle_in(self, tail: LossTail) -> str | None:
        if self._kind != "auto":
            return None
        if tail.kept.obstacle or not (name := tail.unknown_operation):
            return tail.kept.obstacle
        return f"the loss has a term that dsbatch does not know to be each sample's own ({name})"

    def learn(self, check: "AsLoadedCheck") -> str | None:
        """Take in a step that ran as loaded. Returns why its loss cannot be regrouped, and the way out."""
        own = check.obstacle or (None if check.has_one_backward_each else _SEVERAL_BACKWARDS)
        gathered = self._backend.ranks.gather_objects((own, [] if own else check.readings()))
        self._as_loaded = [reading for _, readings in gathered for reading in readings]
        obstacle = next(filter(None, (each for each, _ in gathered)), None)
        return obstacle and f"{obstacle}. {loss_kinds.DECLARE}"

    def update(self, loaded: Sequence[LoadedBatch], samples: StepSamples) -> bool:
        """Probe the loss if that is due, and return True if it has. It may raise `DroppedStep`."""
        self._steps += 1
        is_due = not self.laws or self._steps >= self._next_probe or type(samples) is not self._probed_samples
        has_declared_mean = any(law.count.kind == "targets" and not law.is_shown for law in self.laws)
        if not is_due and self._contrasts[0] and (self._contrasts[1] or not has_declared_mean):
            return False
        targets = (each for batch in loaded for each in batch.targets)
        traits = [_Sample(length, *each) for length, each in zip(samples.lengths, targets, strict=True)]
        shapes = np.repeat(samples.shapes, [batch.count for batch in loaded])
        pairs = _telling_pairs(traits, np.flatnonzero(shapes == shapes[0]).tolist())
        contrasts = self._backend.ranks.gather_array(_contrasts(traits, pairs)).any(axis=1)
        if not is_due and not (contrasts & ~self._contrasts).any():
            return False
        self._probe(loaded[0], samples, pairs)
        self._contrasts |= contrasts
        self._next_probe, self._probed_samples = _PROBE_GROWTH * self._steps, type(samples)
        return True

    def _probe(self, origin: LoadedBatch, samples: StepSamples, pairs: list[tuple[int, int]]) -> None:
        # Other step sizes show which of them the loss divides by.
        doubled = replace(origin, items=None if origin.items is None else 2 * origin.items)
        origins = origin, doubled, replace(origin, accumulation=origin.accumulation + 1)
        try:
            groups = [group for one, other in pairs for group in ([one], [other], [one, other])]
            readings = self._read(samples, groups, [each for each in origins for _ in range(3)])
            splits = [Split(*readings[first : first + 3]) for first in range(0, len(readings), 3)]
        except DroppedStep as dropped:
            if dropped.unproven:
                raise
            readings, splits = [], []
        if not readings:  # Two samples do not fit in memory.
            readings = self._read(samples, [[pairs[0][0]]] * len(origins), origins)
        gathered = self._backend.ranks.gather_objects((readings, splits))
        readings = [reading for own, _ in gathered for reading in own]
        self._infer(readings, [split for _, own in gathered for split in own])

    def _read(
        self, samples: StepSamples, groups: list[list[int]], origins: Sequence[LoadedBatch]
    ) -> list[LossReading]:
        batches, finding, readings = [], None, []
        try:
            for group, origin in zip(groups, origins, strict=True):
                digests = [samples.digests[each] for each in group] if samples.digests else ()
                inputs = samples.collated([samples.samples[each] for each in group], digests)
                batches.append(TrainerBatch(inputs, len(group), origin))
        except OtherBatch as other:
            finding = other
        vote(self._backend.ranks, False, finding)

        def observe(batch: TrainerBatch, loss: torch.Tensor) -> None:
            tail = self.reader.read(loss, batch.inputs, batch.samples)
            reading = tail.kept.full_reading(
                batch.inputs, batch.samples, step_sizes=step_sizes_of(batch.origin)
            )
            readings.append(replace(reading, obstacle=self.obstacle_in(tail)))
            self._probed_weights = [part.class_weights for part in tail.kept.parts]

        self._backend.probe(batches, observe)
        has_all = len(readings) == len(batches)
        vote(self._backend.ranks, False, None if has_all else _refuted(_SEVERAL_BACKWARDS))
        return readings

    def _infer(self, probed: list[LossReading], splits: list[Split]) -> None:
        readings = [*probed, *self._as_loaded]
        obstacle = next(filter(None, (reading.obstacle for reading in readings)), None)
        if not obstacle and any(reading.form != readings[0].form for reading in readings):
            obstacle = loss_kinds.OTHER_FORMS
        laws: list[Law] = []
        for part in range(0 if obstacle else len(readings[0].parts)):
            fitting = self._laws_that_fit(readings, part)
            if not splits and not self._as_loaded:  # Lone samples show no count, and only a sum needs none.
                fitting = [law for law in fitting if self._is_plain_without_pairs(law, readings[0], part)]
            if fitting and not all(map(_is_finite, splits)):
                raise DroppedStep(
                    0, OtherLoss(f"the loss of a few samples was not finite. {loss_kinds.APPROXIMATE}")
                )
            laws += laws_by_values(fitting, splits, part, self._tolerance())[:1]
            if len(laws) <= part:
                obstacle = loss_kinds.OTHER_VALUES if fitting else self._why_none_fits(splits)
                break
        if obstacle and self._kind == "approximate" and self.reader.kind != OPAQUE:
            raise DroppedStep(0, OtherLoss(f"{obstacle}. The next step is regrouped all the same."))
        if obstacle:
            raise DroppedStep(0, _refuted(obstacle))
        self.laws, self.form, self._class_weights = laws, readings[0].form, self._probed_weights
        self._as_loaded = []

    def _laws_that_fit(self, readings: list[LossReading], part: int) -> list[Law]:
        first = readings[0].parts[part]
        if any(scale.source == KNOWN for scale in first.scales):
            return laws_that_fit(readings, part, [*first.amounts, NOTHING])
        return laws_that_fit(readings, part, [SAMPLES, NOTHING, *first.label_counts])

    def _is_plain_without_pairs(self, law: Law, reading: LossReading, part: int) -> bool:
        if law.count == NOTHING and all(trend.by_items for trend in law.trends):
            return True
        scales = reading.parts[part].scales
        return law.has_rows or not any(scale.source == KNOWN for scale in scales)

    def _why_none_fits(self, splits: list[Split]) -> str:
        if self._kind == "token_mean":
            return loss_kinds.NO_LABELS
        return loss_kinds.OTHER_SCALES if splits else "two samples do not fit in memory, to check the loss"

    def _tolerance(self) -> Tolerance | None:
        if self._kind == "approximate":
            return None
        arguments = self._backend.trainer.args
        tolerance = tolerance_of(self._backend.engine, has_autocast=arguments.bf16 or arguments.fp16)
        is_repeat = self.laws and self._contrasts[0]
        return Tolerance(*(_LATER_TOLERANCE * each for each in tolerance)) if is_repeat else tolerance


class AsLoadedCheck:
    """A `LossCheck` that only reads."""

    def __init__(self, proof: LossProof, batches: Sequence[TrainerBatch]) -> None:
        self._proof, self._batches = proof, batches
        self._kept: list[KeptLoss] = []
        self.obstacle: str | None = None

    @property
    def has_one_backward_each(self) -> bool:
        return len(self._kept) == len(self._batches)

    def before_backward(self, number: int, loss: torch.Tensor) -> torch.Tensor:
        batch = self._batches[number]
        tail = self._proof.reader.read(loss, batch.inputs, batch.samples)
        self.obstacle = self.obstacle or self._proof.obstacle_in(tail)
        self._kept.append(tail.kept)
        return loss

    def before_update(self) -> None:
        pass

    def readings(self) -> list[LossReading]:
        return [
            kept.full_reading(batch.inputs, batch.samples, step_sizes=step_sizes_of(batch.origin))
            for kept, batch in zip(self._kept, self._batches, strict=True)
        ]


class RegroupedCheck:
    """A `LossCheck` that weights each loss, and raises unless it follows the proven laws."""

    def __init__(self, proof: LossProof, batches: Sequence[TrainerBatch]) -> None:
        self._proof, self._batches = proof, batches
        self._kept: list[KeptLoss] = []
        self.losses: list[torch.Tensor] = []
        """Each micro-batch's weighted loss."""

    def before_backward(self, number: int, loss: torch.Tensor) -> torch.Tensor:
        batch = self._batches[number]
        if len(self._kept) != number:
            raise _refuted(_SEVERAL_BACKWARDS)
        tail = self._proof.reader.read(loss, batch.inputs, batch.samples)
        if obstacle := self._proof.obstacle_in(tail):
            raise _refuted(obstacle)
        if len(tail.kept.parts) != len(batch.weights):
            raise _changed()
        weighted = tail.weighted(batch.weights)
        self._kept.append(tail.kept)
        self.losses.append(weighted.detach())
        return weighted

    def before_update(self) -> None:
        """The numbers are compared only now, so that the host waits for the device once in a step."""
        laws = self._proof.laws
        for number, (kept, batch) in enumerate(zip(self._kept, self._batches, strict=True)):
            amounts = [{law.count: amount} for law, amount in zip(laws, batch.amounts, strict=True)]
            reading = kept.reading(amounts, batch.inputs, step_sizes=step_sizes_of(batch.origin))
            if reading.form != self._proof.form or not all(
                law.holds_in(reading, part) for part, law in enumerate(laws)
            ):
                raise _changed()
            if all(law.constants_in(reading, part) is None for part, law in enumerate(laws)):
                self.losses[number] = torch.zeros_like(self.losses[number])  # A mean over nothing is NaN.


def step_sizes_of(batch: LoadedBatch) -> tuple[float, float]:
    return 1.0 if batch.items is None else float(batch.items), batch.accumulation


def _refuted(clause: str) -> Refuted:
    return Refuted(f"{clause}. {loss_kinds.DECLARE}")


def _changed() -> OtherLoss:
    return OtherLoss(f"the loss has other terms or factors than in the steps before. {loss_kinds.DECLARE}")


def _is_finite(split: Split) -> bool:
    """A NaN is no fault where a part has nothing to count."""
    return all(
        math.isfinite(part.value)
        or any(scale.divisor == 0 for scale in part.scales)
        or not part.amount(next(iter(part.label_counts), SAMPLES))
        for reading in split
        for part in reading.parts
    )


def _telling_pairs(samples: Sequence[_Sample], candidates: Sequence[int]) -> list[tuple[int, int]]:
    """Three pairs of `candidates` that differ as much as possible. A lone sample is paired with itself.

    The longest samples are left out, as two of them may not fit in memory.
    """
    usable = sorted(
        [each for each in candidates if samples[each].shifted_targets] or candidates, key=samples.__getitem__
    )
    short = usable[: max(2, len(usable) * 3 // 4)]
    if (
        samples[short[0]].length == samples[short[-1]].length
    ):  # Only a longer sample can show what padding does.
        short += [each for each in usable if samples[each].length >= _CONTRAST * samples[short[0]].length][:1]
    by_targets = sorted(short, key=lambda each: samples[each].targets)
    middle = (len(short) - 1) // 3
    # Only a sample whose first position is a target tells the two means over tokens apart.
    third = next(
        (each for each in usable if samples[each].targets > samples[each].shifted_targets), short[middle]
    )
    partner = short[-1 - middle] if short[-1 - middle] != third else short[0]
    return [(short[0], short[-1]), (by_targets[0], by_targets[-1]), (third, partner)]


def _contrasts(samples: Sequence[_Sample], pairs: Sequence[tuple[int, int]]) -> list[bool]:
    """Whether any pair differs in length, and between the two means over tokens."""
    both = [(samples[one], samples[other]) for one, other in pairs]
    return [
        any(max(a.length, b.length) >= _CONTRAST * max(1, min(a.length, b.length)) for a, b in both),
        any(a.targets * b.shifted_targets != b.targets * a.shifted_targets for a, b in both),
    ]
