import re

import pytest

from tests.launched.harness import ROOT, start_ranks, steps_of


@pytest.mark.parametrize(
    ("script", "steps"),
    [("train_plain.py", 31), ("train_with_dsbatch.py", 32), ("train_with_accelerate.py", 32)],
)
def test_it_learns(script, steps):
    losses = [
        float(loss) for loss in re.findall(r"loss ([\d.]+)", start_ranks(2, ROOT / "examples" / script))
    ]
    assert len(losses) == steps  # The plain loop drops the short last batch.
    assert losses[0] > 5 and losses[-1] < 3.5


def test_the_trainer_learns(tmp_path):
    start_ranks(2, ROOT / "examples/train_with_trainer.py", "--output_dir", tmp_path)
    steps = steps_of(tmp_path / "dsbatch")
    assert len(steps) == 32 and steps[0]["loss"] > 5 and steps[-1]["loss"] < 3.5
