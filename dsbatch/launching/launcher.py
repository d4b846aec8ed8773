"""Run DeepSpeed's launcher on this machine, and turn a failed launch into a single error."""

import base64
import json
import os
import random
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NoReturn

import psutil

from dsbatch.device.cluster import PORTS
from dsbatch.device.environment import FAILURE_VARIABLE, OUT_OF_MEMORY_EXIT, OWNER_VARIABLE
from dsbatch.errors import DsbatchError, OutOfMemoryError
from dsbatch.launching.devices import Placement
from dsbatch.launching.orphans import signal_and_wait


def launch_job(
    config: dict[str, Any],
    flags: Sequence[str],
    placement: Placement,
    output: IO[Any] | int | None = None,
    variables: Mapping[str, str] | None = None,
) -> None:
    """Launch dsbatch's entry point on a copy of the job, so that later edits of the file have no effect."""
    with tempfile.TemporaryDirectory(prefix="dsbatch-") as scratch:
        job = Path(scratch, "job.json")
        job.write_text(json.dumps(config))
        launch(["--module", "dsbatch.runtime.entry", f"--config={job}", *flags], placement, output, variables)


def launch(
    program: Sequence[str],
    placement: Placement,
    output: IO[Any] | int | None = None,
    variables: Mapping[str, str] | None = None,
) -> None:
    """Run `program` (a script and its arguments) on every rank. No process of it outlives this call."""
    with tempfile.TemporaryDirectory(prefix="dsbatch-") as scratch:
        failure = Path(scratch, "failure")
        environment = os.environ | {
            "DS_ACCELERATOR": placement.kind,
            "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)]),
            OWNER_VARIABLE: str(os.getpid()),
            FAILURE_VARIABLE: str(failure),
            **(variables or {}),
        }
        process = psutil.Popen(
            [*_launcher(placement), *program],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            # Ctrl-C must reach only this process. The launcher would give the ranks just 30 s to save.
            preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT]),
        )
        try:
            with _forwarding_stop_signals(process):
                exit_code = process.wait()
        finally:
            _kill_tree(process)
        if exit_code:
            raise _failure(int(exit_code), failure)


@contextmanager
def _forwarding_stop_signals(launcher: psutil.Popen) -> Iterator[None]:
    """On SIGTERM or Ctrl-C, send the ranks SIGTERM and wait for them to exit. A second signal kills them.

    The signal bypasses DeepSpeed's launcher, which would give the ranks only 30 s.
    """
    received: list[int] = []

    def forward(number: int, _: object) -> None:
        ranks: list[psutil.Process] = []
        with suppress(psutil.NoSuchProcess):
            ranks = [] if received else launcher.children()
            for rank in ranks:
                rank.terminate()
        received.append(number)
        if not ranks:
            _exit_on(number)

    # A job in the background of a script ignores SIGINT.
    numbers = [
        number for number in (signal.SIGTERM, signal.SIGINT) if signal.getsignal(number) != signal.SIG_IGN
    ]
    previous_handlers = {number: signal.signal(number, forward) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
    if received:
        _exit_on(received[0])


def _exit_on(number: int) -> NoReturn:
    if number == signal.SIGINT:
        raise KeyboardInterrupt
    sys.exit(128 + number)


def free_port() -> int:
    """A free port from below the kernel's ephemeral range.

    The kernel could assign an ephemeral port to an outgoing connection while the ranks are still importing.
    """
    for port in random.SystemRandom().sample(PORTS, 100):
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("", port))
            return port
    raise DsbatchError(f"Found no free port from {PORTS[0]} to {PORTS[-1]} for the ranks. Free one of them.")


def _launcher(placement: Placement) -> list[str]:
    # This is the command that `deepspeed` runs on each node. `deepspeed --num_gpus` itself would drop
    # CUDA_VISIBLE_DEVICES, obey a hostfile that happens to exist, and keep SIGTERM from the ranks.
    world = base64.urlsafe_b64encode(json.dumps({"localhost": placement.slots}).encode()).decode()
    return [
        sys.executable,
        "-m",
        "deepspeed.launcher.launch",
        f"--world_info={world}",
        "--master_addr=127.0.0.1",
        f"--master_port={free_port()}",
        "--log_level=critical",
    ]


def _kill_tree(launcher: psutil.Popen) -> None:
    if not launcher.is_running():
        return
    tree: list[psutil.Process] = [launcher]
    with suppress(psutil.NoSuchProcess):
        launcher.suspend()  # So that it starts no rank between the listing and the kill.
        tree += launcher.children(recursive=True)
    signal_and_wait(tree, signal.SIGKILL, seconds=2)


def _failure(exit_code: int, report: Path) -> DsbatchError:
    if report.exists() and exit_code == OUT_OF_MEMORY_EXIT:
        return OutOfMemoryError(report.read_text(encoding="utf-8"))
    if report.exists() and report.stat().st_size:
        error = DsbatchError(report.read_text(encoding="utf-8"))
        error.exit_code = 2 if exit_code == 2 else 1
        return error
    if exit_code % 256 == 256 - signal.SIGKILL:
        return OutOfMemoryError("A rank was killed, most likely by the kernel's OOM killer.")
    ending = f"signal {-exit_code % 256}" if exit_code < 0 or exit_code > 192 else f"exit code {exit_code}"
    return DsbatchError(f"A rank ended with {ending}. Any message that it left is above.")
