"""The choice of speed-ups, against a simulated job whose memory and time follow them."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsbatch.batch import Sizes
from dsbatch.errors import SettingError
from dsbatch.policy.by_samples import StartingPoint
from dsbatch.policy.by_tokens import ByTokens, SampleLengths
from dsbatch.policy.memory_model import RankMemoryModel
from dsbatch.policy.micro_batch import OutOfBudgetError
from dsbatch.policy.packs import pack
from dsbatch.policy.padding import Padding
from dsbatch.policy.rank_buckets import RankBuckets
from dsbatch.policy.regrouping import GroupingRules
from dsbatch.policy.speedups import NAMES, LayerMemory, SpeedupOffer, Speedups, parse_speedups
from dsbatch.policy.state import Budgets, SizeLimits
from dsbatch.policy.step_figures import ShapeFigures, StepFigures
from dsbatch.records.memory_usage import MemoryUsage
from dsbatch.records.run import Step

LAYERS = 16
RESTING = 100_000
LAYER, LOGITS, WEIGHTS = 10, 30, 20_000
"""The first two are for a token."""
OFFER = SpeedupOffer(
    frozenset(NAMES), layers=LAYERS, chunk_bytes=10**9, gradient_bytes=WEIGHTS, weight_bytes=WEIGHTS
)
AS_LOADED = GroupingRules(pools=[[range(16)]], may_split=False, is_final=True)


class Job:
    """One rank with 16 samples a step."""

    def __init__(self, room, rules=GroupingRules(), pass_seconds=50, packing_cost=1, **offer):  # noqa: B008
        self.room, self.rules, self.offer = room, rules, replace(OFFER, **offer)
        self.pass_seconds, self.packing_cost = pass_seconds, packing_cost
        self.records, self.random = [], np.random.default_rng(0)
        buckets = RankBuckets(np.zeros(1, int), np.array([2**40]))
        self.strategy = ByTokens.start(
            StartingPoint(Sizes(1, 16, 1), SizeLimits(), buckets, 1, self.budgets, True)
        )

    @property
    def budgets(self):
        return Budgets([RESTING + self.room], [RESTING + self.room])

    def take(self, steps, fails_above=np.inf):
        for step in range(len(self.records), len(self.records) + steps):
            lengths, replays = self.random.lognormal(np.log(64), 0.5, 16).clip(8, 200).astype(int), 0
            self.strategy = self.strategy.decide(step, np.inf, self.budgets, None)
            while True:
                shapes = SampleLengths(lengths, self.rules, self.offer)
                self.strategy = self.strategy.after_loading(step, shapes, self.budgets)
                if self._working_bytes() <= fails_above:
                    break
                self.strategy = self.strategy.on_oom(step, 0, 0, self.budgets)
                replays += 1
            figures = self._figures()
            if self.strategy.speedups.plain_layers:
                self.offer = replace(
                    self.offer, measured_layers=LAYERS, layer_memory=LayerMemory(LAYER * 8, 8, 200)
                )
            self.strategy = self.strategy.observe(step, figures, self.budgets)
            sizes, peaks = (16, 16, 1, 16, 1), ([self._working_bytes()], [self.room])
            record = Step(step, 0, 1.0, 0.1, figures.seconds, *sizes, *peaks, replays=replays)
            self.records.append(self.strategy.described(record, self.strategy.sizes))
        return self.records[-steps:]

    def _working_bytes(self):
        on = self.strategy.speedups
        tokens = max(load.tokens for load in self.strategy.grouping.loads()[0])
        per_token = LAYER * min(LAYERS, 1 + on.plain_layers) + LAYERS + (0 if on.chunks_loss else LOGITS)
        return tokens * per_token + WEIGHTS * (on.reduces_once + on.gathered_quarters / 4)

    def _figures(self):
        on, grouping = self.strategy.speedups, self.strategy.grouping
        per_token = 4 - on.plain_layers / LAYERS + (0.5 if on.chunks_loss else 1)
        per_pass = self.pass_seconds * (3 - on.reduces_once - on.gathered_quarters / 4)
        seconds = grouping.padded_tokens * per_token * (self.packing_cost if on.packs else 1)
        peak = RESTING + self._working_bytes()
        shapes = ShapeFigures(np.array([peak]), np.array([RESTING]), Padding())
        seconds += per_pass * len(grouping.slots)
        figures = StepFigures(
            1.0, seconds, np.array([peak]), [MemoryUsage(peak)], np.zeros((5, 1)), shapes=shapes
        )
        if not self.records:
            figures.first_models = [RankMemoryModel(16, 1, 0, 0, RESTING, {1: peak})]
        return figures


def keeps_the_budget(records):
    return all(step.peak_bytes <= step.budget_bytes for step in records)


def test_with_room_no_layer_is_recomputed_and_each_speedup_is_timed():
    first, *_, last = Job(10**7).take(80)
    assert (first.speedups, first.checkpointed_layers, last.checkpointed_layers) == (None, LAYERS, 0)
    assert list(last.speedups) == list(NAMES) and min(last.speedups.values()) > 1


def test_a_speedup_that_is_slower_is_turned_off_unless_it_was_named():
    assert "packing" not in Job(10**7, packing_cost=2).take(80)[-1].speedups
    assert all("packing" in step.speedups for step in Job(10**7, packing_cost=2, is_timed=False).take(80)[1:])


@pytest.mark.parametrize("room", [15_000, 30_000, 60_000, 120_000, 250_000])
def test_the_speedups_keep_any_budget_and_beat_regrouping_alone(room):
    ours, theirs = (Job(room, names=frozenset(names)).take(150) for names in (NAMES, ()))
    assert keeps_the_budget(ours)
    assert sum(step.seconds for step in ours[100:]) < 0.9 * sum(step.seconds for step in theirs[100:])


def test_the_layers_and_the_token_budget_are_chosen_together():
    names = frozenset({"checkpointing"})
    cheap, costly = (Job(60_000, pass_seconds=cost, names=names).take(45)[-1] for cost in (1, 1000))
    assert cheap.token_budget < costly.token_budget and cheap.checkpointed_layers < costly.checkpointed_layers


def test_a_step_makes_room_to_measure_a_layer_where_its_tokens_would_fill_the_budget():
    job = Job(40_000, pass_seconds=1000, names=frozenset({"checkpointing"}))
    job.strategy = replace(job.strategy, tokens=replace(job.strategy.tokens, first_micro_batch=6))
    assert keeps_the_budget(job.take(10)) and job.offer.measured_layers == LAYERS


def test_layers_are_recomputed_while_the_budget_is_low():
    job = Job(10**7, AS_LOADED, is_timed=False)
    assert job.take(5)[-1].checkpointed_layers == 0
    job.room = 200_000
    low = job.take(20)
    assert keeps_the_budget(low) and all(step.checkpointed_layers > 0 for step in low)
    job.room = 10**7
    assert job.take(1)[0].checkpointed_layers == 0


def test_a_batch_that_must_run_as_loaded_is_replayed_with_checkpointing_that_the_job_had_off():
    records = Job(150_000, AS_LOADED, own_plain_layers=LAYERS).take(100, fails_above=150_000)
    assert (records[0].replays, records[0].checkpointed_layers) == (1, LAYERS)
    assert not any(step.replays for step in records[1:])
    with pytest.raises(OutOfBudgetError):
        Job(10**7, own_plain_layers=LAYERS).take(1, fails_above=100)


def test_zero_3_holds_its_count_of_layers():
    def changes(**offer):
        records = Job(300_000, AS_LOADED, is_timed=False, names=frozenset({"checkpointing"}), **offer).take(
            200
        )
        assert keeps_the_budget(records)
        return np.count_nonzero(np.diff([step.checkpointed_layers for step in records]))

    assert changes(has_prefetch_trace=True) < 20 and changes() > 80


def test_a_job_goes_on_if_the_chunked_loss_that_its_first_step_needed_is_ruled_out():
    job = Job(10**7, AS_LOADED)
    assert "chunked_loss" in job.take(1, fails_above=100_000)[0].speedups
    job.offer = replace(job.offer, names=frozenset())
    assert [step.speedups for step in job.take(3)] == [None] * 3 and job.strategy.speedups == Speedups()


@given(
    st.lists(st.integers(1, 300), min_size=1, max_size=60),
    st.integers(1, 600),
    st.integers(1, 5),
    st.booleans(),
)
def test_packs_have_each_sample_once_and_are_balanced_by_tokens(lengths, most, ranks, same_sizes):
    lengths = np.array(lengths)
    grouping = pack(lengths, lambda load, _: load.tokens <= most, most, ranks, same_sizes=same_sizes)
    by_rank = [grouping.micro_batches(rank) for rank in range(ranks)]
    groups = [group for own in by_rank for group in own]
    assert sorted(position for group in groups for position in group) == list(range(len(lengths)))
    assert all(len(group) <= 1 or lengths[group].sum() <= most for group in groups)
    assert np.ptp([sum(lengths[group].sum() for group in own) for own in by_rank]) <= lengths.max()
    assert all(
        grouping.owners()[group].tolist() == [rank] * len(group)
        for rank in range(ranks)
        for group in by_rank[rank]
    )
    if same_sizes and len(lengths) % ranks == 0:
        assert len({tuple(map(len, own)) for own in by_rank}) == 1


@pytest.mark.parametrize(
    ("given", "words"),
    [("packing", "a list"), (None, "a list"), (["paking"], '"packing"')],
)
def test_a_wrong_list_of_speedups_is_refused(given, words):
    with pytest.raises(SettingError, match=words):
        parse_speedups(given)
