import random
import time

import pytest
from megatron.core.transformer.enums import LayerType
from megatron.core.transformer.pipeline_parallel_layer_layout import PipelineParallelLayerLayout

from dsbatch.batch import divisors
from dsbatch.job_files.megatron.pipeline_layout import LayoutError, Segment, parse_layout

KINDS = (LayerType.embedding, LayerType.decoder, LayerType.mtp, LayerType.loss)
PIECES = (*"ELmttt|||,", "t*3", "t*12", "t*0", "|*2", "(tt|)*3", "(|t*2)*2", "(t,m)*1", *"()*2x ")


def compare_with_megatron(text):
    """True if both parse the text. They must agree on that, and on each segment of each rank."""
    try:
        count = PipelineParallelLayerLayout.get_num_stages_from_str(text)
    except AssertionError:
        with pytest.raises(LayoutError):
            parse_layout(text)
        return False
    ours = parse_layout(text)
    assert len(ours.segments) == count
    for ranks in divisors(count):
        theirs = PipelineParallelLayerLayout(text, ranks)
        expected = [tuple(Segment(*map(each.count, KINDS)) for each in rank) for rank in theirs.layout]
        assert ours.by_rank(ranks) == expected
        assert len(ours.by_rank(ranks)[0]) == theirs.virtual_pipeline_model_parallel_size
        assert ours.total == Segment(*map(theirs.flatten_layout.count, KINDS))
    return True


@pytest.mark.parametrize(
    "text", ["Et*20|t*4|t*4|t*4L", "Et*3|(tt|)*29,m|L", "E|(t|)*3,|*2tmm|L", "E(t*2|)*3L", "EtL", ""]
)
def test_a_layout_is_parsed_as_megatron_parses_it(text):
    assert compare_with_megatron(text)


def test_random_layouts_are_parsed_or_refused_as_by_megatron():
    draw = random.Random(0)
    texts = ("".join(draw.choices(PIECES, k=draw.randint(1, 8))) for _ in range(1500))
    assert 300 < sum(map(compare_with_megatron, texts)) < 1200


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("Et*999999999999L", "over 20,000"),
        ("Et*" + "9" * 5000, "over 20,000"),
        ("(t*9999|)*999", "over 20,000"),
        ("t" * 1_000_000, "over 20,000"),
        ("(" * 300 + "t" + ")*9" * 300, "nested"),
        ("(" * 20_000, "nested"),
        ("E(tt)L", "need a count"),
        ("Et*2*2L", "'2'|'\\*'"),
        ("'EtL'", "where one of"),
    ],
    ids=lambda value: value[:20],
)
def test_a_huge_or_malformed_layout_is_refused_quickly(text, said):
    start = time.process_time()
    with pytest.raises(LayoutError, match=said):
        parse_layout(text)
    assert time.process_time() - start < 0.2


def test_the_ranks_must_divide_the_segments():
    with pytest.raises(LayoutError, match="2 pipeline ranks do not divide 3 segments"):
        parse_layout("Et|t|tL").by_rank(2)
