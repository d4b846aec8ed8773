"""Which regrouping of a step's loaded batches keeps the Trainer's gradient, and with which loss weights."""

import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from dsbatch.device.collectives import RankGroup
from dsbatch.integrations.transformers.backend import TrainerBatch
from dsbatch.integrations.transformers.loading import LoadedBatch, row_count
from dsbatch.integrations.transformers.loss_proof import LossProof, OtherLoss
from dsbatch.integrations.transformers.samples import OtherBatch, StepSamples
from dsbatch.monitor.loss.counts import counted_tensor
from dsbatch.monitor.loss.reading import RowFactors, Weight
from dsbatch.monitor.oom import DroppedStep, Unproven, vote
from dsbatch.monitor.sample_exchange import exchange, gather_lengths
from dsbatch.policy.loss_kinds import DECLARE
from dsbatch.policy.loss_laws import Law
from dsbatch.policy.regrouping import Grouping, GroupingRules


class StaysOnItsRank(Unproven):
    """A sample cannot be pickled."""


class AsLoadedPlan:
    """Each loaded batch is one micro-batch. Make it, and call `micro_batches`, on all ranks."""

    has_own_lengths = False
    """True if `lengths` count the samples' tokens without any padding, as packing needs."""

    def __init__(
        self, loaded: Sequence[LoadedBatch], lengths: Sequence[float], ranks: RankGroup, *, is_final: bool
    ) -> None:
        self._loaded, self._ranks = loaded, ranks
        unmasked = [batch.unmasked_tokens() for batch in loaded]
        own_tokens = -np.inf if None in unmasked else sum(filter(None, unmasked))
        rows = ranks.gather_array([own_tokens, *(batch.count for batch in loaded), *self._more_figures()])
        self.unmasked_tokens = int(rows[0].sum()) if rows[0].min() > 0 else None
        self._counts = rows[1 : 1 + len(loaded)].astype(int).T
        """By rank and loaded batch."""
        self._figures = rows[1 + len(loaded) :]
        self.lengths = gather_lengths(ranks, lengths, self._counts.sum(axis=1).tolist())
        self._ends = self._counts.cumsum().reshape(self._counts.shape)
        self._starts = self._ends - self._counts
        pools = [
            list(map(range, starts, ends)) for starts, ends in zip(self._starts.T, self._ends.T, strict=True)
        ]
        self.rules = GroupingRules(pools=pools, may_split=False, is_final=is_final)

    def micro_batches(self, grouping: Grouping) -> list[tuple[TrainerBatch, list[int]]]:
        """This rank's micro-batches, each with the positions of its samples in the step."""
        groups = grouping.micro_batches(self._ranks.rank)
        batches = (TrainerBatch(batch.inputs, batch.count, batch) for batch in self._loaded)
        return list(zip(batches, groups, strict=True))

    def _more_figures(self) -> list[float]:
        return []


class StepPlan(AsLoadedPlan):
    """Other micro-batches, with the same gradient.

    The Trainer's gradient is the mean over the ranks of the sum of their loaded batches' gradients. In each
    part of the loss, a sample counts by the inverse of what its loaded batch divides by. So samples may share
    a micro-batch if those divisors are equal, or if the part's gradient can be scaled sample by sample.
    """

    def __init__(
        self,
        loaded: Sequence[LoadedBatch],
        samples: StepSamples,
        proof: LossProof,
        ranks: RankGroup,
        *,
        same_sizes: bool,
        may_move: bool,
        needs_one_path: bool,
    ) -> None:
        self._samples, self._proof = samples, proof
        super().__init__(loaded, samples.lengths, ranks, is_final=False)
        most_shapes, has_other_rows, has_media = self._figures[:3].max(axis=1)
        self.has_own_lengths = (
            samples.can_move and self.unmasked_tokens == self.lengths.sum() and not has_media
        )
        has_one_task = self._figures[3:5].min() == self._figures[3:5].max()
        divisors = self._figures[5:].T.reshape(-1, len(proof.laws))
        if np.isnan(divisors).any():
            raise DroppedStep(0, OtherLoss(f"a batch lacks what the loss has divided by so far. {DECLARE}"))
        self._divisors = divisors.repeat(self._counts.flatten(), axis=0)
        """By sample and part."""
        is_even = divisors.min(axis=0) == divisors.max(axis=0)
        self.has_uneven_means = not all(
            even or (law.has_rows and not has_other_rows)
            for law, even in zip(proof.laws, is_even, strict=True)
        )
        # In older versions of transformers, a stream's last batches join the next epoch's first step.
        is_one_load = len({(id(each.items), each.accumulation) for each in loaded}) == 1
        may_merge = is_one_load and most_shapes == 1 and has_one_task and not self.has_uneven_means
        if may_merge and may_move and samples.can_move and self.lengths.min() < self.lengths.max():
            self.rules = GroupingRules(same_sizes, has_image=self._images() if needs_one_path else None)
        elif may_merge:
            self.rules = GroupingRules(pools=[list(map(range, self._starts[:, 0], self._ends[:, -1]))])
        else:
            self.rules = GroupingRules(pools=self.rules.pools)

    def micro_batches(self, grouping: Grouping) -> list[tuple[TrainerBatch, list[int]]]:
        """Raises `DroppedStep` on all ranks if any cannot make its own."""
        made, finding = [], None
        try:
            made = self._made(grouping)
        except Unproven as unproven:
            finding = unproven
        vote(self._ranks, False, finding)
        return made

    def _images(self) -> np.ndarray | None:
        """Which of the step's samples have one, or None for a model that takes no images."""
        if self._loaded[0].image_token is None:
            return None
        own = np.concatenate([batch.has_image for batch in self._loaded]).astype(int).tolist()
        return gather_lengths(self._ranks, own, self._counts.sum(axis=1).tolist()) > 0

    def _more_figures(self) -> list[float]:
        has_other_rows = any(row_count(batch.inputs) != batch.count for batch in self._loaded)
        divisors = (self._proof.amounts(batch.inputs, batch.count) for batch in self._loaded)
        tasks = [_task_of(batch) for batch in self._loaded]
        has_media = any(batch.media.any() for batch in self._loaded)
        figures = [len(set(self._samples.shapes)), has_other_rows, has_media, min(tasks), max(tasks)]
        return [*figures, *(each for own in divisors for each in own)]

    def _made(self, grouping: Grouping) -> list[tuple[TrainerBatch, list[int]]]:
        samples, rank = self._samples, self._ranks.rank
        pairs = zip(samples.samples, samples.digests or [0] * len(samples.samples), strict=True)
        known: dict[int, Any] | None = dict(enumerate(pairs, start=int(self._starts[rank, 0])))
        if known and not self.rules.pools:
            known = exchange(self._ranks, known, grouping)
        if known is None:
            raise StaysOnItsRank("a sample cannot be pickled")
        made = []
        for slot, group in enumerate(grouping.micro_batches(rank)):
            positions = sorted(group) if self.rules.pools else group
            if not group:  # The other ranks have a micro-batch here, so this one runs a sample at weight 0.
                stand_ins = grouping.stand_ins
                positions = [stand_ins[slot] if stand_ins else min(known, key=self.lengths.__getitem__)]
            number = (
                int(np.searchsorted(self._ends[rank], positions[0], side="right")) if self.rules.pools else 0
            )
            origin = self._loaded[number]
            if positions == list(range(self._starts[rank, number], self._ends[rank, number])):
                inputs = origin.inputs
            else:
                inputs = samples.collated(*map(list, zip(*map(known.__getitem__, positions), strict=True)))
            amounts = self._proof.amounts(inputs, len(positions))
            parts = enumerate(zip(self._proof.laws, amounts, strict=True))
            weights = [
                _weight(law, inputs, amount, self._divisors[positions, part]) if group else 0.0
                for part, (law, amount) in parts
            ]
            has_images = self.rules.has_image is not None and bool(self.rules.has_image[positions[0]])
            made.append(
                (TrainerBatch(inputs, len(positions), origin, amounts, weights, has_images), positions)
            )
        return made


def _task_of(batch: LoadedBatch) -> int:
    """A checksum of the ids that all the batch's samples share, such as a task's or a language's.

    A model may read such an id from the first sample alone, so batches that differ in it are not mixed.
    """
    shared = {}
    for key, value in batch.inputs.items() if isinstance(batch.inputs, Mapping) else ():
        is_ids = isinstance(value, torch.Tensor) and not value.is_floating_point()
        if is_ids and value.shape[:1] == (value.numel(),) == (batch.count,):
            value = value.flatten().tolist()
        is_target = "label" in key or key.endswith("_positions")
        if isinstance(value, list) and value and isinstance(value[0], int | str) and not is_target:
            shared[key] = value[0] if all(each == value[0] for each in value) else None
    return zlib.crc32(repr(sorted(shared.items())).encode())


def _weight(law: Law, inputs: Any, amount: float, divisors: np.ndarray) -> Weight:
    """What turns a micro-batch's mean into its samples' shares of their loaded batches' means."""
    if math.isnan(amount):
        raise OtherBatch("the collator leaves out a tensor in some batches")
    factors = np.divide(amount, divisors, out=np.zeros(len(divisors)), where=divisors > 0)
    if not amount or factors.min() == factors.max():
        return float(factors[0])
    targets = counted_tensor(law.count, inputs)
    if targets is None or len(targets) != len(divisors):
        raise OtherBatch("the collator puts several samples in one row")
    by_sample = (targets != law.count.ignored).reshape(len(targets), -1).sum(dim=1).cpu()
    return RowFactors(torch.from_numpy(factors).float().repeat_interleave(by_sample))
