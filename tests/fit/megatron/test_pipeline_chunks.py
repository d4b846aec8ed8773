"""The chunks and the activations in flight, tested against megatron-core's layouts and schedule."""

from itertools import accumulate
from types import SimpleNamespace

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from dsbatch.fit.megatron.pipeline_chunks import chunks_by_rank, peak_in_flight
from dsbatch.job_files.megatron.arguments import LAYERS, LAYOUT, PP, Arguments
from dsbatch.job_files.syntax.values import UnknownError


@pytest.mark.parametrize(
    ("text", "ranks"), [("Et*20|t*4|t*4|t*4L", 4), ("Et*3|(tt|)*6,t*17|L|", 5), ("E|(t*8|)*4m|L|", 2)]
)
def test_each_chunk_has_the_layers_that_megatron_builds(text, ranks):
    from megatron.core.transformer.enums import LayerType
    from megatron.core.transformer.pipeline_parallel_layer_layout import PipelineParallelLayerLayout

    theirs = PipelineParallelLayerLayout(text, ranks).layout
    ours = chunks_by_rank(Arguments({}).changed({LAYOUT: text, PP: ranks, LAYERS: 32}))
    assert [[(each.segment.decoder, each.segment.mtp) for each in rank] for rank in ours] == [
        [(each.count(LayerType.decoder), each.count(LayerType.mtp)) for each in rank] for rank in theirs
    ]


@pytest.mark.parametrize("text", ["Et|t|tL", "Et|xL"])
def test_a_layout_that_does_not_apply_is_not_taken_for_an_even_one(text):
    with pytest.raises(UnknownError, match=LAYOUT):
        chunks_by_rank(Arguments({}).changed({LAYOUT: text, PP: 2, LAYERS: 3}))


@given(st.lists(st.integers(0, 9), min_size=2, max_size=4), st.integers(2, 4), st.integers(2, 40), st.data())
def test_the_peak_is_that_of_megatrons_interleaved_schedule(amounts, ranks, count, data):
    from megatron.core.pipeline_parallel import schedules

    rank, group = data.draw(st.integers(0, ranks - 1)), data.draw(st.integers(ranks, 2 * ranks))
    assume(group <= count and not 0 < count % group < ranks)
    pipeline = SimpleNamespace(size=lambda: ranks, rank=lambda: rank)
    communicator = SimpleNamespace(pp_group=pipeline, virtual_pipeline_model_parallel_size=len(amounts))
    total, _, warm_up, _ = schedules.get_pp_rank_microbatches(
        count, len(amounts), group, p2p_communicator=communicator
    )
    chunks = [chunk for _, chunk in schedules.get_schedule_table(count, len(amounts), group)]
    changes = [amounts[chunk] for chunk in chunks[:warm_up]]
    for done in range(total - warm_up):
        changes += [amounts[chunks[warm_up + done]], -amounts[-1 - chunks[done]]]
    assert peak_in_flight(amounts, rank, ranks, count, group) == max(accumulate(changes))


def test_without_virtual_stages_a_rank_holds_a_micro_batch_for_each_stage_from_it_on():
    assert [peak_in_flight([10], rank, 4, 3, 4) for rank in range(4)] == [30, 30, 20, 10]
