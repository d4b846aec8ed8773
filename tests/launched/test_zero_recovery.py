"""An OOM anywhere in a plain engine's step is replayed in place, under two versions of DeepSpeed."""

import pytest

from tests.launched.harness import DEVICE, Cases, deepspeed_of
from tests.launched.reference import largest_difference

CPU = {"device": "cpu"}
ENGINES = {
    "zero 0": {"stage": 0},
    "zero 1, overlap_comm": {"stage": 1, "overlap_comm": True},
    "zero 1, bf16": {"stage": 1, "bf16": True},
    "zero 2": {"stage": 2},
    "zero 2, overlap_comm, bf16, checkpointing": {
        "stage": 2,
        "overlap_comm": True,
        "bf16": True,
        "reentrant": True,
    },
    "zero 2, offload": {"stage": 2, "offload_optimizer": CPU},
    "zero 2, LoRA": {"stage": 2, "lora": True},
    "zero 3": {"stage": 3},
    "zero 3, bf16, checkpointing": {"stage": 3, "bf16": True, "reentrant": True},
    "zero 3, offload": {"stage": 3, "offload_optimizer": CPU, "offload_param": CPU},
    "zero 3, LoRA, checkpointing": {"stage": 3, "lora": True, "reentrant": False},
    "zero 3, reference model": {"stage": 3, "has_reference": True},
}


@pytest.fixture(params=["installed", "oldest"])
def first(request):
    return deepspeed_of(request.param)


@pytest.mark.parametrize(("ranks", "name"), [*((2, name) for name in ENGINES), (3, "zero 2"), (3, "zero 3")])
def test_a_replay_after_a_fault_at_a_random_operation_changes_no_bit(first, tmp_path, ranks, name):
    plain, faulty = Cases("zero_recovery", tmp_path, ranks, first=first)[name]
    assert (plain["replays"], faulty["replays"]) == ([0] * 3, [1] * 3)
    # A GPU's kernels need not repeat to the bit. A lost or doubled gradient gives 1e-2 or more.
    tolerance = 0 if DEVICE == "cpu" else 2e-3 if "bf16" in name else 1e-6
    assert largest_difference(faulty["weights"], plain["weights"]) <= tolerance


@pytest.mark.parametrize("stage", [2, 3])
def test_one_rank_meets_a_real_limit(first, tmp_path, stage):
    plain, limited = Cases("zero_recovery", tmp_path, first=first)["limit", stage]
    assert limited["replays"][0] >= 1 and largest_difference(limited["weights"], plain["weights"]) < 1e-6
