import json
import re

import pytest

from tests.launched.harness import ROOT, start_ranks, steps_of


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("megatron")
    return folder, start_ranks(2, ROOT / "tests/launched/megatron_ranks.py", folder)


@pytest.mark.parametrize("layout", ["tensor", "pipeline"])
def test_a_resize_leaves_the_gradients_as_they_are(launched, layout):
    folder = launched[0] / layout
    for rank in range(2):
        result = json.loads((folder / f"rank-{rank}.json").read_text())
        assert len(result["errors"]) == 4 and max(result["errors"]) < 1e-5
        assert result["estimated_parameters"] == pytest.approx(result["parameters"], rel=0.03)  # No biases.
    steps = steps_of(folder)
    assert [(step["micro_batch"], step["accumulation"]) for step in steps] == [
        (2, 8),
        (8, 2),
        (1, 16),
        (16, 1),
    ]
    assert steps[1]["change"]["reason"] == "manual" and len(steps[0]["peak_bytes"]) == 2


def test_the_example_learns_and_finds_a_faster_size(launched):
    steps = re.findall(r"loss ([\d.]+), micro-batch (\d+)", launched[1])
    assert len(steps) == 20 and float(steps[-1][0]) < float(steps[0][0]) - 1
    assert int(steps[-1][1]) > 2
