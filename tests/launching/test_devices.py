import pytest
import torch

from dsbatch.errors import DsbatchError
from dsbatch.launching.devices import Device, place_ranks


@pytest.fixture
def machine(monkeypatch):
    def having(count, visible=""):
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
    with pytest.raises(DsbatchError, match="--device cpu"):
        place_ranks(2, Device.AUTO)
    assert place_ranks(2, Device.CPU).kind == "cpu"
