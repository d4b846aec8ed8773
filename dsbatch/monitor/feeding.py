"""The three ways from a source to the micro-batches of one attempt at a step, each with its controller."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from dsbatch.batch import Sizes
from dsbatch.data.batch_source import BatchSource, StepBatches
from dsbatch.data.collating import CollateFn, can_pad, padded_length, tensors_in
from dsbatch.data.masked_targets import IGNORED, is_masked
from dsbatch.device.collectives import RankGroup
from dsbatch.jobs.budget import Budget
from dsbatch.monitor.backend import SteppingBackend
from dsbatch.monitor.controller import Controller
from dsbatch.monitor.judging_controller import JudgingController
from dsbatch.monitor.sample_exchange import exchange, gather_lengths
from dsbatch.monitor.token_controller import TokenController
from dsbatch.policy.shape_model import Load
from dsbatch.policy.state import SizeLimits


class Feeder:
    """For samples of one shape. It loads each micro-batch when the engine asks for it."""

    regroups = False

    def __init__(self, backend: SteppingBackend, source: BatchSource) -> None:
        self.backend, self.source = backend, source

    def make_controller(self, budget: Budget | None, limits: SizeLimits) -> Controller:
        controller = Controller(self.backend, budget, limits)
        controller.splits_steps = self.backend.times_micro_batches
        return controller

    def load(self, sizes: Sizes) -> tuple[Sizes, StepBatches]:
        """The sizes to run the step at, and this rank's micro-batches. Call it on all ranks."""
        return sizes, self.source.micro_batches(sizes)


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
            batches = list(data.batches) if self.backend.takes_data else []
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
        *,
        is_weighted: bool,
    ) -> None:
        """`replicas` is the data-parallel group. `is_weighted` says whether there is a `weight_fn`."""
        super().__init__(backend, source)
        self._length_fn, self._replicas, self._is_checked = length_fn, replicas, is_weighted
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
        grouping = self._controller.regroup(lengths)
        groups, batches = grouping.micro_batches(rank), []
        if self.backend.takes_data:
            samples = exchange(self._replicas, dict(enumerate(own, start=sum(step.counts[:rank]))), grouping)
            for number, group in enumerate(each or [grouping.order[-1]] for each in groups):
                batches.append(self.source.collated([samples[position] for position in group], number))
                self._controller.note_padding(lengths[group].max(), padded_length(batches[-1], len(group)))
        if not self._is_checked:
            self._is_checked = True
            _warn_of_masks(batches)
        weights = [len(group) * len(groups) * sizes.data_parallel / len(lengths) for group in groups]
        counts = [len(group) or 1 for group in groups]
        return sizes, StepBatches(iter(batches), weights, len(lengths), counts, step.is_full)

    def _all_lengths(self, own: list[Any], counts: list[int]) -> np.ndarray:
        is_first = self.backend.ranks.rank == self._first_ranks[self._replicas.rank]
        found = [self._length_fn(sample) for sample in own] if is_first else []
        return gather_lengths(self.backend.ranks, found, counts, self._first_ranks)


def _warn_of_masks(batches: list[Any]) -> None:
    if any(is_masked(tensor) for batch in batches for tensor in tensors_in(batch)):
        warnings.warn(
            f"The batches have targets of {IGNORED}, and there is no weight_fn, so a micro-batch counts by "
            "its samples. If the loss is a mean over tokens, give a weight_fn that counts those.",
            stacklevel=1,
        )
