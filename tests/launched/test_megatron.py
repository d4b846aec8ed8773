import json
import re

import pytest

from tests.launched.harness import GPUS, current_megatron, start_ranks, steps_of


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


def with_ddp(folder, tp, pp, mask_name="loss_mask"):
    program = "-m", "tests.launched.ranks.megatron_loop", folder, tp, pp, mask_name
    start_ranks(2, *program, kind=GPUS, first=current_megatron())
    results = [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(2)]
    assert max(result["distance"] for result in results) < 1e-5
    return results[0]


@pytest.mark.parametrize(("tp", "pp"), [(1, 1), (2, 1), (1, 2)])
def test_a_masked_loss_under_megatrons_ddp_and_optimizer_is_resized_and_replayed(tmp_path, tp, pp):
    last_step = [2, 1] if pp == 1 else [4, 0]
    assert with_ddp(tmp_path, tp, pp)["steps"] == [[2, 0], [8, 0], [1, 0], [4, 0], last_step]


@pytest.mark.parametrize("pp", [1, 2])
def test_a_mask_that_dsbatch_cannot_find_keeps_the_given_micro_batch(tmp_path, pp):
    result = with_ddp(tmp_path, 1, pp, "weights")
    assert {size for size, _ in result["steps"]} == {2} and "loss_mask" in result["notes"][0]
