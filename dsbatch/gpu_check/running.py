"""Running the checks, so that one which crashes or hangs does not stop the others."""

import json
import os
import signal
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from dsbatch.device import nvml
from dsbatch.device.cluster import SHARE_GPU_VARIABLE
from dsbatch.errors import DsbatchError
from dsbatch.gpu_check.checks import Check, call_check
from dsbatch.gpu_check.log import logging_to, start_log, warnings_in
from dsbatch.gpu_check.result import CheckResult, GpuReport
from dsbatch.gpu_check.setup import CheckSetup
from dsbatch.launching.devices import Device, place_ranks, visible_gpus
from dsbatch.launching.launcher import launch
from dsbatch.records.json_io import write_json
from dsbatch.units import counted

MACHINE_FILE = "machine.json"
_HUNG_SECONDS = 420
"""For one launch or command, so that a hang under NCCL still ends in a report."""


def check_machine(
    checks: Sequence[Check], device: Device, output: Path, progress: Callable[[str], None], *, is_small: bool
) -> GpuReport:
    """Run the checks, and write their report to `output`. CPU ranks always use the small size."""
    placement = place_ranks(1, device)
    log = start_log(output)
    gpus = len(visible_gpus()) if placement.kind == "cuda" else 0
    if gpus == 1:
        os.environ[SHARE_GPU_VARIABLE] = "1"
    if placement.note:
        progress(f"{placement.note.rpartition(':')[0]}.")
    where = counted(min(gpus, 2), "GPU") if gpus else "CPU ranks"
    progress(f"Running {counted(len(checks), 'check')} on {where}. Their output goes to {log}.")

    started_at = time.monotonic()
    results = {}
    with tempfile.TemporaryDirectory(prefix="dsbatch-") as scratch:
        setup = CheckSetup(placement.kind, gpus, is_small or not gpus, Path(scratch))
        for check, result in run_checks(checks, setup, log):
            progress(f"{check.name}: {result.status}")
            results[check] = result
        machine_file = setup.folder / MACHINE_FILE
        machine = json.loads(machine_file.read_text()) if machine_file.exists() else None
    report = GpuReport(
        setup,
        driver=nvml.driver_version(),
        machine=machine,
        seconds=round(time.monotonic() - started_at),
        results={check.name: results[check] for check in checks},
        warnings=warnings_in(log),
    )
    write_json(output, report.as_dict())
    return report


def run_checks(checks: Sequence[Check], setup: CheckSetup, log: Path) -> Iterator[tuple[Check, CheckResult]]:
    by_ranks: dict[int, list[Check]] = {}
    for check in checks:
        if missing := [package for package in check.packages if not find_spec(package)]:
            yield check, CheckResult("skipped", f'it needs {missing[0]}. Run: pip install "dsbatch[hf]"')
        else:
            by_ranks.setdefault(check.ranks, []).append(check)
    for ranks, pending in by_ranks.items():
        while pending:
            results = _in_ranks(pending, ranks, setup, log) if ranks else [_in_parent(pending[0], setup, log)]
            yield from zip(pending, results, strict=False)
            pending = pending[len(results) :]


def _in_ranks(checks: Sequence[Check], ranks: int, setup: CheckSetup, log: Path) -> list[CheckResult]:
    """The results up to the first check that ended the launch."""
    program = ["--module", "dsbatch.gpu_check.ranks", f"--gpus={setup.gpus}"]
    if setup.is_small:
        program.append("--small")
    program += [str(setup.folder), *(check.function for check in checks)]
    failure = ""
    try:
        with logging_to(log), _ending_a_hang():
            launch(program, place_ranks(ranks, Device(setup.device)))
    except DsbatchError as error:
        failure = str(error)
    results: list[CheckResult] = []
    for check in checks:
        saved = setup.folder / f"{check.function}.json"
        if not saved.exists():
            return [*results, _failed(failure)]
        results.append(CheckResult(**json.loads(saved.read_text())))
    if failure:  # In the shutdown, after the last check.
        results[-1] = _failed(failure)
    return results


def _in_parent(check: Check, setup: CheckSetup, log: Path) -> CheckResult:
    try:
        with logging_to(log), _ending_a_hang():
            return call_check(check.function, setup)
    except DsbatchError as error:
        return _failed(str(error))
    except Exception:
        return _failed(traceback.format_exc())


def _failed(error: str) -> CheckResult:
    last_line = error.strip().rpartition("\n")[2][:300]
    return CheckResult("failed", last_line, {"error": error[-4000:]})


@contextmanager
def _ending_a_hang() -> Iterator[None]:
    def give_up(*_: object) -> None:
        raise DsbatchError(f"It had not ended after {_HUNG_SECONDS} s.")

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(_HUNG_SECONDS)
    try:
        yield
    finally:
        signal.alarm(0)
