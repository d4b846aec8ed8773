import json
import re

import pytest

from tests.launched.harness import start_ranks, steps_of


def launch(case, folder):
    return start_ranks(2, "-m", "tests.launched.ranks.megatron", case, folder)


@pytest.mark.parametrize("layout", ["tensor", "pipeline"])
def test_a_resize_leaves_the_gradients_as_they_are(tmp_path, layout):
    launch(layout, tmp_path)
    for rank in range(2):
        result = json.loads((tmp_path / f"rank-{rank}.json").read_text())
        assert len(result["errors"]) == 4 and max(result["errors"]) < 1e-5
        assert result["estimated_parameters"] == pytest.approx(result["parameters"], rel=0.03)  # No biases.
    steps = steps_of(tmp_path)
    assert [(step["micro_batch"], step["accumulation"]) for step in steps] == [
        (2, 8),
        (8, 2),
        (1, 16),
        (16, 1),
    ]
    assert steps[1]["change"]["reason"] == "manual" and len(steps[0]["peak_bytes"]) == 2


def test_the_example_learns_and_finds_a_faster_size(tmp_path):
    steps = re.findall(r"loss ([\d.]+), micro-batch (\d+)", launch("example", tmp_path))
    assert len(steps) == 20 and float(steps[-1][0]) < float(steps[0][0]) - 1
    assert int(steps[-1][1]) > 2
