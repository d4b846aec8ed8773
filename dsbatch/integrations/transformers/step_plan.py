"""Which regrouping of a step's loaded batches keeps the Trainer's gradient, and with which loss weights."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate

import numpy as np

from dsbatch.device.collectives import RankGroup
from dsbatch.integrations.transformers.backend import TrainerBatch
from dsbatch.integrations.transformers.loading import LoadedBatch
from dsbatch.integrations.transformers.probe import traits_of
from dsbatch.integrations.transformers.samples import StepSamples
from dsbatch.monitor.sample_exchange import exchange, gather_lengths
from dsbatch.policy.loss_kinds import TOKEN_MEANS, LossKind
from dsbatch.policy.regrouping import Grouping, GroupingRules


class StepPlan:
    """Make it, and call `micro_batches`, on all ranks.

    The Trainer's gradient is the mean over the ranks of the sum of their loaded batches' gradients. So two
    samples may share a micro-batch only if they count equally in that: in a mean over a loaded batch, each
    sample or token counts by the inverse of that batch's samples or tokens.
    """

    def __init__(
        self,
        loaded: Sequence[LoadedBatch],
        samples: StepSamples,
        kind: LossKind | None,
        ranks: RankGroup,
        *,
        same_sizes: bool,
        shares_items: bool,
    ) -> None:
        """With no `kind`, the batches run as loaded. `shares_items` means a global `num_items_in_batch`."""
        self._loaded, self._samples, self._kind, self._ranks = loaded, samples, kind, ranks
        unmasked = [batch.unmasked_tokens() for batch in loaded]
        own_tokens = -np.inf if None in unmasked else sum(filter(None, unmasked))
        rows = ranks.gather_array([own_tokens, len(set(samples.shapes)), *(batch.count for batch in loaded)])
        self.unmasked_tokens = int(rows[0].sum()) if rows[0].min() > 0 else None
        counts = rows[2:].astype(int).T
        self.lengths = gather_lengths(ranks, samples.lengths, counts.sum(axis=1).tolist())
        ends = counts.cumsum().reshape(counts.shape)
        self._first = int(ends[ranks.rank, 0] - counts[ranks.rank, 0])
        self._ends = list(accumulate(batch.count for batch in loaded))
        # In older versions of transformers, a stream's last batches join the next epoch's first step.
        is_one_load = len({(id(each.items), each.accumulation) for each in loaded}) == 1
        is_even = kind is LossKind.SUM or (kind is LossKind.SAMPLE_MEAN and counts.min() == counts.max())
        may_merge = is_even and is_one_load and rows[1].max() == 1
        may_move = may_merge and samples.can_move and (shares_items or loaded[0].items is None)
        if may_move and self.lengths.min() < self.lengths.max():
            self.rules = GroupingRules(same_sizes)
        elif may_merge:
            self.rules = GroupingRules(pools=[list(map(range, ends[:, 0] - counts[:, 0], ends[:, -1]))])
        else:
            pools = [list(map(range, end - count, end)) for end, count in zip(ends.T, counts.T, strict=True)]
            self.rules = GroupingRules(pools=pools, may_split=kind is not None)

    def micro_batches(self, grouping: Grouping) -> list[tuple[TrainerBatch, list[int]]]:
        """This rank's micro-batches, each with the positions of its samples in the step."""
        groups, samples = grouping.micro_batches(self._ranks.rank), self._samples
        if self.rules.pools:
            return [self._of_own_samples([each - self._first for each in group]) for group in groups]
        known = exchange(self._ranks, dict(enumerate(samples.samples, start=self._first)), grouping)
        made = []
        for group in groups:
            positions, origin = group or [int(grouping.order[-1])], self._loaded[0]
            weight = bool(group) if self._kind is LossKind.SUM else len(group) / origin.count
            made.append(
                (
                    TrainerBatch(samples.collated([known[each] for each in positions]), weight, origin),
                    positions,
                )
            )
        return made

    def _of_own_samples(self, group: list[int]) -> tuple[TrainerBatch, list[int]]:
        number = int(np.searchsorted(self._ends, group[0], side="right")) if group else 0
        origin, end = self._loaded[number], self._ends[number]
        whole = range(end - origin.count, end)
        if sorted(group) == list(whole):
            inputs, weight = origin.inputs, 1.0
        else:
            weight = self._weight(group, whole)
            if not weight:  # A mean over no tokens is 0 / 0, which no weight can fix.
                group = [self._placeholder()] * max(1, len(group))
            inputs = self._samples.collated([self._samples.samples[each] for each in sorted(group)])
        return TrainerBatch(inputs, weight, origin), [self._first + each for each in group]

    def _weight(self, group: list[int], whole: range) -> float:
        if self._kind not in TOKEN_MEANS:
            return float(bool(group)) if self._kind is LossKind.SUM else len(group) / len(whole)
        amounts = self._amounts
        return sum(amounts[each] for each in group) / max(1, sum(amounts[each] for each in whole))

    def _placeholder(self) -> int:
        amounts, lengths = self._amounts, self._samples.lengths
        return min(range(len(lengths)), key=lambda each: (not amounts[each], lengths[each]))

    @cached_property
    def _amounts(self) -> list[int]:
        assert self._kind
        return [each.amount(self._kind) for each in traits_of(self._loaded, self._samples)]
