import warnings

import pytest
import torch

from dsbatch.errors import DsbatchError
from dsbatch.launching.devices import Device, place_ranks


@pytest.fixture
def machine(monkeypatch):
    def having(count, visible="", capability=(9, 0), starts=True):
        def is_available():
            if not starts:
                warnings.warn("CUDA initialization: The NVIDIA driver is too old. Update it.", stacklevel=1)
            return starts

        monkeypatch.setattr(torch.cuda, "init", lambda: None)
        monkeypatch.setattr(torch.cuda, "is_available", is_available)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_90a", "compute_100"])
        monkeypatch.delenv("DSBATCH_SHARE_GPU", raising=False)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        monkeypatch.delenv("DS_ACCELERATOR", raising=False)

    return having


def test_visible_devices_are_honoured(machine):
    machine(3, "5, GPU-ab12,2")
    placement = place_ranks(2, Device.AUTO)
    assert (placement.kind, placement.slots) == ("cuda", ["5", "GPU-ab12"])


def test_with_no_gpu_it_takes_cpu_ranks_and_says_so(machine):
    machine(0)
    placement = place_ranks(2, Device.AUTO)
    assert (placement.kind, placement.note) == ("cpu", "No GPU found: using 2 CPU ranks.")


def test_with_too_few_it_stops_and_offers_the_cpu(machine):
    machine(1)
    with pytest.raises(DsbatchError, match=r"--gpus 1 --set dsbatch\.stages=1.*--device cpu"):
        place_ranks(2, Device.AUTO)
    assert place_ranks(2, Device.CPU).kind == "cpu"


@pytest.mark.parametrize(
    ("fault", "cause"), [({"starts": False}, "driver is too old"), ({"capability": (6, 1)}, "capability 6.1")]
)
def test_gpus_that_pytorch_cannot_use_are_not_taken(machine, fault, cause):
    machine(2, **fault)
    placement = place_ranks(2, Device.AUTO)
    assert placement.kind == "cpu" and cause in placement.note
    with pytest.raises(DsbatchError, match=cause):
        place_ranks(2, Device.CUDA)


@pytest.mark.parametrize("capability", [(7, 5), (8, 9), (12, 0)])
def test_a_gpu_that_a_build_covers_is_taken(machine, capability):
    machine(1, capability=capability)
    assert place_ranks(1, Device.AUTO).kind == "cuda"


def test_ranks_share_the_first_gpu_when_asked_to(machine, monkeypatch):
    machine(1, "3")
    monkeypatch.setenv("DSBATCH_SHARE_GPU", "1")
    assert place_ranks(2, Device.AUTO).slots == ["3", "3"]


def test_a_gpu_that_the_driver_lists_and_cuda_cannot_start_is_left_out(machine, monkeypatch):
    machine(2)
    monkeypatch.setattr(
        torch.cuda, "init", lambda: monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    )
    with pytest.raises(DsbatchError, match="PyTorch can use 1"):
        place_ranks(2, Device.AUTO)
