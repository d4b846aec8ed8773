import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pynvml
import pytest
from hypothesis import settings

from dsbatch.device import nvml
from dsbatch.units import GIB, MIB
from tests import fork_server
from tests.emulated_gpu.driver import Machine, patch_nvml

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
settings.load_profile("seeded")

# The workers share the cores. torch reads this at its import, which comes later.
os.environ.setdefault("OMP_NUM_THREADS", "1")

ROOT = Path(__file__).parents[1]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The slow files go first, so that all of `make test`'s workers are busy to the end."""
    for item in items:
        if item.path.parent.name == "launched":
            item.add_marker(pytest.mark.launches)
    items.sort(key=lambda item: item.path.parent.name != "launched")


@pytest.fixture(scope="session")
def shared():
    """Real data and configs, which sit beside the checkout where there are any."""
    folder = ROOT.parent / "shared"
    if not folder.is_dir():
        pytest.skip("there is no ../shared")
    return folder


@pytest.fixture
def machine(tmp_path_factory, monkeypatch):
    """Three emulated GPUs, as NVML shows them."""
    machine = Machine(str(tmp_path_factory.mktemp("machine")), 3, 80 * GIB, context_bytes=600 * MIB)
    monkeypatch.setattr(nvml, "gpus", nvml.gpus.__wrapped__)
    with ExitStack() as undo:
        patch_nvml(pynvml, machine, undo)
        yield machine


@pytest.fixture
def gpu(machine, monkeypatch):
    """Put this process's torch on the emulated machine, where GPUs 1 and 2 are visible. Gives the runtime."""
    from tests.emulated_gpu.patches import patch_torch

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,2")
    with ExitStack() as undo:
        yield patch_torch(machine, undo)


@pytest.fixture(scope="session")
def command_server():
    return fork_server.start("tests.cli.preload:preload", os.environ)


@pytest.fixture
def cli(tmp_path, command_server):
    """Run the real command in the test's own folder.

    It is forked from a server that has done its imports. A given `env` may name another server. If it names
    none, the command starts from scratch.
    """

    def run(*arguments, **options):
        command = [sys.executable, "-m", "dsbatch", *map(str, arguments)]
        if server := options["env"].get(fork_server.VARIABLE) if "env" in options else command_server:
            command[1:1] = ["-S", "-I", fork_server.__file__, server]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=900, **options)
        assert "Traceback" not in result.stderr, result.stderr
        return result

    return run


@pytest.fixture
def write(tmp_path):
    """Save a config, given as data, text or bytes."""

    def save(content, name="job.json"):
        if not isinstance(content, str | bytes):
            content = json.dumps(content, indent=2)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save
