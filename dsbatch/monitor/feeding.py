"""The three ways from a source to the micro-batches of one attempt at a step, each with its strategy."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from dsbatch.batch import Sizes
from dsbatch.data.batch_source import BatchSource, StepBatches
from dsbatch.data.collating import CollateError, CollateFn, can_pad, padded_length
from dsbatch.data.fingerprint import fingerprint
from dsbatch.data.loader import IndexedLoader
from dsbatch.data.order import EpochOrder
from dsbatch.data.stream import StreamLoader
from dsbatch.data.workers import Workers
from dsbatch.device.collectives import RankGroup
from dsbatch.errors import SettingError
from dsbatch.monitor.agreement import check_same_data
from dsbatch.monitor.backend import Backend, SteppingBackend
from dsbatch.monitor.batch_dependence import RopeLimit
from dsbatch.monitor.controller import Controller, StartStrategy
from dsbatch.monitor.oom import Unproven, vote
from dsbatch.monitor.sample_exchange import exchange, gather_lengths
from dsbatch.monitor.step_speedups import StepSpeedups, choose_grouping
from dsbatch.policy.by_samples import BySamples
from dsbatch.policy.by_shapes import BatchShapes, ByShapes
from dsbatch.policy.by_tokens import ByTokens
from dsbatch.policy.loss_kinds import ANY_SIZE, APPROXIMATE
from dsbatch.policy.regrouping import NO_RULES, Grouping, GroupingRules
from dsbatch.policy.shape_model import Load, mean_in_flight


class Feeder:
    """For samples of one shape. It loads each micro-batch when the engine asks for it."""

    regroups = False

    def __init__(self, backend: SteppingBackend, source: BatchSource) -> None:
        self.backend, self.source = backend, source
        self.config_micro_batch = backend.sizes.micro_batch
        self.rope: RopeLimit | None = None
        self.checks_batches = False
        """True if a user's function collates them, so that other sizes may fail or be padded otherwise."""
        self.start_strategy: StartStrategy = BySamples.start
        self.speedups: StepSpeedups | None = None
        """Only a feeder that `regroups` uses them."""

    def load(self, controller: Controller) -> tuple[Sizes, StepBatches]:
        """The sizes to run the step at, and this rank's micro-batches. Call it on all ranks."""
        sizes = controller.sizes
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
        self.start_strategy = ByShapes.start

    def load(self, controller: Controller) -> tuple[Sizes, StepBatches]:
        sizes = controller.sizes
        while True:
            data = self.source.micro_batches(sizes)
            batches = self._loaded(data, sizes)
            lengths = map(padded_length, batches, data.counts)
            loads = [
                Load(count * length, length) for count, length in zip(data.counts, lengths, strict=False)
            ]
            shapes = self._all_shapes(sizes, loads, controller.measurer.most_in_flight)
            fitting = controller.after_loading(shapes).sizes
            if fitting == sizes:
                return sizes, data._replace(batches=iter(batches))
            sizes = fitting

    def _all_shapes(self, sizes: Sizes, loads: Sequence[Load], in_flight: int) -> BatchShapes:
        """`loads` are this rank's micro-batches, or none if it takes no data."""
        lengths = [load.length for load in loads]
        fullest = max(loads, default=Load(0, 0))
        held = max(mean_in_flight(loads, in_flight)) if loads else fullest
        extremes = min(lengths, default=np.inf), max(lengths, default=0)
        rows = self.backend.ranks.gather_array([*extremes, *fullest, *held])
        fullest, held = (Load(*rows[first : first + 2, rows[first].argmax()].tolist()) for first in (2, 4))
        return BatchShapes(sizes, float(rows[0].min()), float(rows[1].max()), fullest, held, self._can_pad)


class RegroupingFeeder(Feeder):
    """Each data-parallel rank loads its part of the step, and sends each sample to the rank that runs it."""

    regroups = True

    def __init__(
        self, backend: SteppingBackend, source: BatchSource, length_fn: Callable[[Any], Any]
    ) -> None:
        super().__init__(backend, source)
        self._length_fn = length_fn
        self._replicas = RankGroup.of(backend.device, backend.data_parallel_group)
        [data_ranks] = backend.ranks.gather_array([backend.data_rank])
        self._first_ranks = np.unique(data_ranks, return_index=True)[1]
        """The rank whose lengths count for each data-parallel rank: that of the first stage."""
        self.start_strategy = by_tokens(backend)

    def load(self, controller: Controller) -> tuple[Sizes, StepBatches]:
        sizes = controller.sizes
        step, rank = self.source.samples(sizes), self._replicas.rank
        own = list(step.own) if self.backend.takes_data else []
        lengths = self._all_lengths(own, step.counts)
        grouping, samples = self._regrouped(controller, lengths, own, step.counts)
        groups = grouping.micro_batches(rank)
        batches, failure = [], None
        try:
            for number, group in enumerate(groups if self.backend.takes_data else ()):
                group = group or [min(samples, key=lengths.__getitem__)]  # A placeholder.
                batches.append(self.source.collated([samples[position] for position in group], number))
                controller.measurer.note_padding(lengths[group].max(), padded_length(batches[-1], len(group)))
        except CollateError as error:
            failure = error
        self._vote_on(batches, failure)
        weights = [len(group) * len(groups) * sizes.data_parallel / len(lengths) for group in groups]
        counts = [len(group) or 1 for group in groups]
        return sizes, StepBatches(iter(batches), weights, len(lengths), counts, step.is_full)

    def _regrouped(
        self, controller: Controller, lengths: np.ndarray, own: list[Any], counts: list[int]
    ) -> tuple[Grouping, dict[int, Any]]:
        """The grouping, and this rank's samples by position. If one cannot be pickled, none moves."""

        def regroup(rules: GroupingRules) -> Grouping:
            return choose_grouping(controller, self.speedups, lengths, rules, self._replicas.rank)

        loaded = dict(enumerate(own, start=sum(counts[: self._replicas.rank])))
        grouping = regroup(NO_RULES)
        samples = exchange(self._replicas, loaded, grouping) if self.backend.takes_data else {}
        if all(self.backend.ranks.gather([samples is not None])[0]):
            return grouping, samples or {}
        if not all(counts):
            raise SettingError(
                "A sample cannot be pickled, and a rank has none of its own in this short step. Make "
                "samples of tensors, arrays and plain Python values, or give attach drop_last=True."
            )
        pool = [range(start, end) for start, end in pairwise(accumulate(counts, initial=0))]
        return regroup(GroupingRules(pools=[pool])), loaded

    def _all_lengths(self, own: list[Any], counts: list[int]) -> np.ndarray:
        is_first = self.backend.ranks.rank == self._first_ranks[self._replicas.rank]
        found = [self._length_fn(sample) for sample in own] if is_first else []
        return gather_lengths(self.backend.ranks, found, counts, self._first_ranks)


def make_feeder(
    backend: SteppingBackend,
    dataset: Any,
    collate_fn: CollateFn | None,
    workers: Workers,
    *,
    order: EpochOrder | None,
    is_judged: bool,
    drops_last: bool,
    group: int = 1,
    is_weighted: bool = False,
    length_fn: Callable[[Any], Any] | None = None,
    seed: int = 0,
    stream: str | None = None,
) -> Feeder:
    """The feeder of a dataset, with its source. Call it on all ranks.

    Args:
        order: that of a map-style dataset, or None for a stream, which takes `seed` and `stream` instead.
        is_judged: true if each step's shapes must be known before it runs.
        is_weighted: true if a `weight_fn` reads all of a step's micro-batches before it runs.
    """
    ranks = backend.ranks
    shared: dict[str, Any] = {"data_rank": backend.data_rank, "drops_last": drops_last}
    source: BatchSource
    if order:
        check_same_data(ranks, backend.position.stage, *fingerprint(dataset))
        shared |= {"group": group, "is_read_at_once": is_judged or is_weighted, "agree": ranks.agree}
        source = IndexedLoader(dataset, collate_fn, order, workers, **shared)
    else:
        source = StreamLoader(
            dataset, collate_fn, workers, ranks, seed=seed, sizes=backend.sizes, kind=stream, **shared
        )
    check_sizes(backend.sizes, backend, source)
    if length_fn:
        return RegroupingFeeder(backend, source, length_fn)
    return JudgingFeeder(backend, source, collate_fn) if is_judged else Feeder(backend, source)


def check_sizes(sizes: Sizes, backend: SteppingBackend, source: BatchSource) -> None:
    source.check_sizes(sizes)
    if sizes.accumulation % (multiple := backend.accumulation_multiple_of):
        raise SettingError(
            f"Virtual stages cannot take accumulation {sizes.accumulation}. Use a multiple of {multiple}."
        )


def by_tokens(backend: Backend) -> StartStrategy:
    """The strategy that regroups steps for this model. Call it on all ranks."""
    elements: Counter[int] = Counter()
    for parameter in backend.module.parameters():
        shape = getattr(parameter, "ds_shape", parameter.shape)  # ZeRO 3 keeps the whole shape there.
        if len(shape) == 2:
            elements[min(shape)] += math.prod(shape)
    # The hidden size is the shorter side that most of the matrices' elements have.
    hidden_size = max(elements, key=elements.__getitem__, default=0)
    return partial(ByTokens.start, hidden_size=max(backend.ranks.gather([hidden_size])[0]))
