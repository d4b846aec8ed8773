"""An OOM anywhere in a plain engine's step is replayed in place, under two versions of DeepSpeed."""

import pytest
import torch

from tests.launched.harness import DEVICE, ROOT, deepspeed_of, start_ranks
from tests.launched.reference import largest_difference


@pytest.fixture(scope="module", params=["installed", "oldest"])
def ran(request, tmp_path_factory):
    folder, results = tmp_path_factory.mktemp("faults"), {}
    for ranks in (2, 3):
        start_ranks(ranks, ROOT / "tests/launched/zero_faults.py", folder, first=deepspeed_of(request.param))
        results[ranks] = torch.load(folder / f"faults-{ranks}.pt", weights_only=True)
    return results


@pytest.mark.parametrize(("ranks", "count"), [(2, 12), (3, 2)])
def test_a_replay_after_a_fault_at_a_random_operation_changes_no_bit(ran, ranks, count):
    cases = {name: outcomes for name, outcomes in ran[ranks].items() if isinstance(name, str)}
    assert len(cases) == count
    for name, (plain, faulty) in cases.items():
        assert (plain["replays"], faulty["replays"]) == ([0] * 3, [1] * 3), name
        # A GPU's kernels need not repeat to the bit. A lost or doubled gradient gives 1e-2 or more.
        tolerance = 0 if DEVICE == "cpu" else 2e-3 if "bf16" in name else 1e-6
        assert largest_difference(faulty["weights"], plain["weights"]) <= tolerance, name


@pytest.mark.parametrize("stage", [2, 3])
def test_one_rank_meets_a_real_limit(ran, stage):
    plain, limited = ran[2]["limit", stage]
    assert limited["replays"][0] >= 1 and largest_difference(limited["weights"], plain["weights"]) < 1e-6
