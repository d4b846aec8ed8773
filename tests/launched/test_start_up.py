import json

import pytest

from tests.launched.harness import ROOT, start_ranks


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("start-up")
    start_ranks(2, ROOT / "tests/launched/start_up.py", folder)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def test_the_profile_stops_short_of_slow_sizes_and_still_predicts_them(ranks):
    # A rank profiles three layers that each sleep 1 ms a sample, and trains six of them.
    assert ranks[0]["profiled"] == ranks[1]["profiled"] and 32 <= ranks[0]["profiled"][-1] <= 256
    assert ranks[0]["seconds"]["1024"] > 0.8 * 6 * 1.024


def test_a_model_with_experts_is_clipped_as_deepspeed_does_it(ranks):
    for ours, theirs in (rank["clipped"] for rank in ranks):
        assert ours == theirs
