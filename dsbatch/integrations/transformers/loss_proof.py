"""Proving how a Trainer's loss combines its samples.

The laws come from the graphs of a step that ran as loaded, and of a probe: a few samples alone and in pairs,
with no dropout and no backward. The probe's values can refute a law that the graphs allow.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from dsbatch.integrations.transformers.backend import TrainerBackend, TrainerBatch
from dsbatch.integrations.transformers.loading import LoadedBatch
from dsbatch.integrations.transformers.probe_pairs import ProbePairs
from dsbatch.integrations.transformers.samples import OtherBatch, StepSamples
from dsbatch.monitor.loss.counts import amount_of
from dsbatch.monitor.loss.reading import OPAQUE, LossReader, LossTail
from dsbatch.monitor.oom import DroppedStep, Unproven, vote
from dsbatch.policy import loss_kinds
from dsbatch.policy.loss_laws import (
    HALF,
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

_PROBE_GROWTH = 4
"""The values are compared again after that many times as many steps, as a dependence may start at 0."""
_LATER_TOLERANCE = 3
"""Rounding in half precision must not refute, in one of many probes, what the first has allowed."""
SEVERAL_BACKWARDS = "training_step does not call backward exactly once"


class OtherLoss(Unproven):
    """The loss is not the one that was proven."""


class Refuted(Unproven):
    """The loss depends on the grouping, or cannot be shown not to. That is final."""


class NotThisStep(Unproven):
    """This step's batches cannot be regrouped. The next step's may be."""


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
        self._evidence: list[LossReading] = []
        """All ranks' readings of the step that was read as loaded, and of the probes."""
        self._has_loaded_step = False
        self._steps = self._next_probe = 0
        self._contrasts = np.zeros(2, bool)
        self._probed_samples: set[type] = set()

    @property
    def wants_a_loaded_step(self) -> bool:
        return not self.laws and not self._has_loaded_step

    def forget(self) -> None:
        """After `OtherLoss`: the loss must be read as loaded, and probed, again."""
        self.laws, self._evidence, self._has_loaded_step = [], [], False
        if self._kind == "approximate":
            self.reader = LossReader(OPAQUE)

    def amounts(self, inputs: object, samples: int) -> list[float]:
        """By part, what the loss of such a batch divides by."""
        pairs = zip(self.laws, self._class_weights, strict=True)
        return [amount_of(law.count, inputs, samples, weights) for law, weights in pairs]

    def refuted(self, clause: str) -> Refuted:
        return Refuted(f"{clause}. {loss_kinds.way_out(self._kind)}")

    def obstacle_in(self, tail: LossTail) -> str | None:
        if self._kind != "auto":
            return None
        if tail.kept.obstacle or not (name := tail.unknown_operation):
            return tail.kept.obstacle
        return f"the loss has a term that dsbatch does not know to be each sample's own (it ends in {name})"

    def learn(self, obstacle: str | None, readings: list[LossReading]) -> str | None:
        """Take in a step that ran as loaded. Returns why its loss cannot be regrouped, and the way out."""
        gathered = self._backend.ranks.gather_objects((obstacle, readings))
        self._evidence = [reading for _, own in gathered for reading in own]
        self._has_loaded_step = True
        obstacle = next(filter(None, (each for each, _ in gathered)), None)
        return obstacle and str(self.refuted(obstacle))

    def update(self, loaded: Sequence[LoadedBatch], samples: StepSamples) -> bool:
        """Probe the loss if that is due, and return True if it has. It may raise `DroppedStep`."""
        self._steps += 1
        is_due = not self.laws or self._steps >= self._next_probe or type(samples) not in self._probed_samples
        has_declared_mean = any(law.count.kind == "targets" and not law.is_shown for law in self.laws)
        if not is_due and self._contrasts[0] and (self._contrasts[1] or not has_declared_mean):
            return False
        pairs = ProbePairs(loaded, samples, self._on_one_path(loaded))
        by_rank = self._backend.ranks.gather_array([pairs.has_targets, *pairs.contrasts])
        has_targets, contrasts = by_rank[0].any(), by_rank[1:].any(axis=1)
        if not has_targets and not self.laws:
            raise DroppedStep(0, NotThisStep("no sample has a label, so that the loss cannot be checked."))
        if not has_targets or not (is_due or (contrasts & ~self._contrasts).any()):
            return False
        self._probe(loaded[0], samples, pairs.pairs)
        self._contrasts |= contrasts
        self._next_probe = _PROBE_GROWTH * self._steps
        self._probed_samples.add(type(samples))
        return True

    def _on_one_path(self, loaded: Sequence[LoadedBatch]) -> np.ndarray | None:
        """The samples of a kind that all ranks have: those with images, or else those without."""
        if not self._backend.guard.needs_one_path or loaded[0].image_token is None:
            return None
        has_image = np.concatenate([batch.has_image for batch in loaded])
        kinds = has_image, ~has_image
        by_rank = self._backend.ranks.gather([bool(kind.any()) for kind in kinds])
        return next((kind for kind, found in zip(kinds, by_rank, strict=True) if all(found)), None)

    def _probe(self, origin: LoadedBatch, samples: StepSamples, pairs: list[tuple[int, int]]) -> None:
        # Other step sizes show which of them the loss divides by.
        doubled = replace(origin, items=None if origin.items is None else 2 * origin.items)
        origins = origin, doubled, replace(origin, accumulation=origin.accumulation + 1)
        groups = [group for one, other in pairs for group in ([one], [other], [one, other])]
        readings = self._read(samples, groups, [each for each in origins for _ in range(3)])
        splits = [Split(*readings[first : first + 3]) for first in range(0, len(readings), 3)]
        if not readings and self.laws:
            return
        readings = readings or self._read(samples, [[one] for one, _ in pairs], origins)
        if not readings:
            raise DroppedStep(0, NotThisStep("a lone sample has run out of memory in a check of the loss."))
        gathered = self._backend.ranks.gather_objects((readings, splits))
        self._evidence += [reading for own, _ in gathered for reading in own]
        self._infer([split for _, own in gathered for split in own])

    def _read(
        self, samples: StepSamples, groups: list[list[int]], origins: Sequence[LoadedBatch]
    ) -> list[LossReading]:
        """The loss of each group of samples, or none if a rank runs out of memory."""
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
            reading = tail.kept.full_reading(batch.inputs, batch.samples, step_sizes=batch.origin.step_sizes)
            readings.append(replace(reading, obstacle=self.obstacle_in(tail)))
            self._probed_weights = [part.class_weights for part in tail.kept.parts]

        try:
            self._backend.probe(batches, observe)
        except DroppedStep as dropped:
            if dropped.unproven:
                raise
            return []
        has_all = len(readings) == len(batches)
        vote(self._backend.ranks, False, None if has_all else self.refuted(SEVERAL_BACKWARDS))
        return readings

    def _infer(self, splits: list[Split]) -> None:
        readings = self._evidence
        if obstacle := next(filter(None, (reading.obstacle for reading in readings)), None):
            raise DroppedStep(0, self.refuted(obstacle))
        if any(reading.form != readings[0].form for reading in readings):
            raise self._no_law(loss_kinds.OTHER_FORMS)
        if not all(map(_is_finite, splits)):
            raise DroppedStep(0, OtherLoss("the loss of a few samples was not finite."))
        laws = []
        for part in range(len(readings[0].parts)):
            if not (fitting := self._laws_that_fit(part, has_pairs=bool(splits))):
                raise self._no_law(self._why_none_fits(splits))
            if not (standing := laws_by_values(fitting, splits, part, self._tolerance())):
                raise DroppedStep(0, self.refuted(loss_kinds.OTHER_VALUES))
            earlier = [law for law in standing if self.laws and law.count == self.laws[part].count]
            laws.append((earlier or standing)[0])
        self.laws, self.form, self._class_weights = laws, readings[0].form, self._probed_weights

    def _no_law(self, clause: str) -> DroppedStep:
        """A loss that has changed since it was proven may settle in its new form."""
        may_settle = self.laws or (self._kind == "approximate" and self.reader.kind != OPAQUE)
        return DroppedStep(0, changed() if may_settle else self.refuted(clause))

    def _laws_that_fit(self, part: int, *, has_pairs: bool) -> list[Law]:
        first = self._evidence[0].parts[part]
        if not any(scale.source == KNOWN for scale in first.scales):
            return laws_that_fit(self._evidence, part, [SAMPLES, NOTHING, *first.label_counts])
        laws = laws_that_fit(self._evidence, part, [*first.amounts, NOTHING])
        if has_pairs:
            return laws
        # Lone samples may not tell a sum from a mean. These two kinds are plain from one graph.
        sums = [law for law in laws if law.count == NOTHING and all(each.by_items for each in law.trends)]
        means = [law for law in laws if law.has_rows and first.scales[0].reduction == "mean"]
        return sums or means or (laws if self._has_loaded_step else [])

    def _why_none_fits(self, splits: list[Split]) -> str:
        if self._kind == "token_mean":
            return loss_kinds.NO_LABELS
        return loss_kinds.OTHER_SCALES if splits else "two samples do not fit in memory, to check the loss"

    def _tolerance(self) -> Tolerance | None:
        if self._kind == "approximate":
            return None
        arguments = self._backend.trainer.args
        tolerance = HALF if arguments.bf16 or arguments.fp16 else self._backend.guard.tolerance
        is_repeat = self.laws and self._contrasts[0]
        return Tolerance(*(_LATER_TOLERANCE * each for each in tolerance)) if is_repeat else tolerance


def changed() -> OtherLoss:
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
