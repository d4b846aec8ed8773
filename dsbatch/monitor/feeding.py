"""The three ways from a source to the micro-batches of one attempt at a step, each with its controller."""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from dsbatch.batch import Sizes
from dsbatch.data.batch_source import BatchSource, StepBatches
from dsbatch.data.collating import CollateError, CollateFn, can_pad, padded_length
from dsbatch.device.collectives import RankGroup
from dsbatch.errors import SettingError
from dsbatch.jobs.budget import Budget
from dsbatch.monitor.backend import SteppingBackend
from dsbatch.monitor.batch_dependence import RopeLimit
from dsbatch.monitor.controller import Controller
from dsbatch.monitor.judging_controller import JudgingController
from dsbatch.monitor.oom import Unproven, vote
from dsbatch.monitor.sample_exchange import exchange, gather_lengths
from dsbatch.monitor.token_controller import TokenController
from dsbatch.policy.loss_kinds import ANY_SIZE, APPROXIMATE
from dsbatch.policy.regrouping import Grouping, GroupingRules
from dsbatch.policy.shape_model import Load
from dsbatch.policy.state import SizeLimits


class Feeder:
    """For samples of one shape. It loads each micro-batch when the engine asks for it."""

    regroups = False

    def __init__(self, backend: SteppingBackend, source: BatchSource) -> None:
        self.backend, self.source = backend, source
        self.config_micro_batch = backend.sizes.micro_batch
        self.rope: RopeLimit | None = None
        self.checks_batches = False
        """True if a user's function collates them, so that other sizes may fail or be padded otherwise."""

    def make_controller(self, budget: Budget | None, limits: SizeLimits) -> Controller:
        controller = Controller(self.backend, budget, limits)
        controller.splits_steps = self.backend.times_micro_batches
        return controller

    def load(self, sizes: Sizes) -> tuple[Sizes, StepBatches]:
        """The sizes to run the step at, and this rank's micro-batches. Call it on all ranks."""
        data = self.source.micro_batches(sizes)
        if self.checks_batches and sizes.micro_batch != self.config_micro_batch:
            data = data._replace(batches=iter(self._loaded(data, sizes)))
        return sizes, data

    def _loaded(self, data: StepBatches, sizes: Sizes) -> list[Any]:
        batches = data.batches if self.backend.takes_data else iter(())
        if sizes.micro_batch == self.config_micro_batch:
            return list(batches)
        try:
            loaded, failure = list(batches), None
        except CollateError as error:
            loaded, failure = [], error
        self._vote_on(loaded, failure)
        return loaded

    def _vote_on(self, batches: list[Any], error: CollateError | None) -> None:
        """Raise `DroppedStep` on all ranks if any cannot use the micro-batches that dsbatch has formed."""
        unproven = None
        if error:
            cause = (
                str(error).strip().splitlines()[-1].rpartition("CollateError: ")[2]
            )  # A worker adds its stack.
            unproven = Unproven(f"{cause}. {ANY_SIZE}")
        elif self.rope and (obstacle := next(filter(None, map(self.rope.obstacle, batches)), None)):
            unproven = Unproven(f"{obstacle}. {APPROXIMATE}")
        vote(self.backend.ranks, False, unproven)


def needs_judging(backend: SteppingBackend, collate_fn: CollateFn | None, *, shapes_vary: bool) -> bool:
    """True if batches may differ in shape. With no function that pads, they can only at micro-batch 1."""
    is_open = can_pad(collate_fn) or (shapes_vary and backend.sizes.micro_batch == 1)
    return any(backend.ranks.gather([is_open])[0])


class JudgingFeeder(Feeder):
    """Loads the whole step first, and again at a smaller micro-batch if its shapes would not fit."""

    def __init__(self, backend: SteppingBackend, source: BatchSource, collate_fn: CollateFn | None) -> None:
        super().__init__(backend, source)
        self._can_pad = any(backend.ranks.gather([can_pad(collate_fn)])[0])

    def make_controller(self, budget: Budget | None, limits: SizeLimits) -> Controller:
        self._controller = JudgingController(self.backend, budget, limits)
        return self._controller

    def load(self, sizes: Sizes) -> tuple[Sizes, StepBatches]:
        while True:
            data = self.source.micro_batches(sizes)
            batches = self._loaded(data, sizes)
            lengths = map(padded_length, batches, data.counts)
            loads = [
                Load(count * length, length) for count, length in zip(data.counts, lengths, strict=False)
            ]
            if (fitting := self._controller.judge(sizes, loads, can_pad=self._can_pad)) == sizes:
                return sizes, data._replace(batches=iter(batches))
            sizes = fitting


class RegroupingFeeder(Feeder):
    """Each data-parallel rank loads its part of the step, and sends each sample to the rank that runs it."""

    regroups = True

    def __init__(
        self,
        backend: SteppingBackend,
        source: BatchSource,
        length_fn: Callable[[Any], Any],
        replicas: RankGroup,
    ) -> None:
        """`replicas` is the data-parallel group."""
        super().__init__(backend, source)
        self._length_fn, self._replicas = length_fn, replicas
        [data_ranks] = backend.ranks.gather_array([replicas.rank])
        self._first_ranks = np.unique(data_ranks, return_index=True)[1]
        """The rank whose lengths count for each data-parallel rank: that of the first stage."""

    def make_controller(self, budget: Budget | None, limits: SizeLimits) -> Controller:
        self._controller = TokenController(self.backend, budget, limits)
        return self._controller

    def load(self, sizes: Sizes) -> tuple[Sizes, StepBatches]:
        step, rank = self.source.samples(sizes), self._replicas.rank
        own = list(step.own) if self.backend.takes_data else []
        lengths = self._all_lengths(own, step.counts)
        grouping, samples = self._regrouped(lengths, own, step.counts)
        groups = grouping.micro_batches(rank)
        batches, failure = [], None
        try:
            for number, group in enumerate(groups if self.backend.takes_data else ()):
                group = group or [min(samples, key=lengths.__getitem__)]  # A placeholder.
                batches.append(self.source.collated([samples[position] for position in group], number))
                self._controller.note_padding(lengths[group].max(), padded_length(batches[-1], len(group)))
        except CollateError as error:
            failure = error
        self._vote_on(batches, failure)
        weights = [len(group) * len(groups) * sizes.data_parallel / len(lengths) for group in groups]
        counts = [len(group) or 1 for group in groups]
        return sizes, StepBatches(iter(batches), weights, len(lengths), counts, step.is_full)

    def _regrouped(
        self, lengths: np.ndarray, own: list[Any], counts: list[int]
    ) -> tuple[Grouping, dict[int, Any]]:
        """The grouping, and this rank's samples by position. If one cannot be pickled, none moves."""
        loaded = dict(enumerate(own, start=sum(counts[: self._replicas.rank])))
        grouping = self._controller.regroup(lengths)
        samples = exchange(self._replicas, loaded, grouping) if self.backend.takes_data else {}
        if all(self.backend.ranks.gather([samples is not None])[0]):
            return grouping, samples or {}
        if not all(counts):
            raise SettingError(
                "A sample cannot be pickled, and a rank has none of its own in this short step. Make "
                "samples of tensors, arrays and plain Python values, or give attach drop_last=True."
            )
        pool = [range(start, end) for start, end in pairwise(accumulate(counts, initial=0))]
        return self._controller.regroup(lengths, GroupingRules(pools=[pool])), loaded

    def _all_lengths(self, own: list[Any], counts: list[int]) -> np.ndarray:
        is_first = self.backend.ranks.rank == self._first_ranks[self._replicas.rank]
        found = [self._length_fn(sample) for sample in own] if is_first else []
        return gather_lengths(self.backend.ranks, found, counts, self._first_ranks)
