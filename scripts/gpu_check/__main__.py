"""Check dsbatch on this machine's GPUs, and write a report that can go into a bug report."""

import argparse
import json
import os
import re
import signal
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import Any

from dsbatch.device import nvml
from dsbatch.device.cluster import SHARE_GPU_VARIABLE
from dsbatch.errors import DsbatchError
from dsbatch.files import check_writable
from dsbatch.launching.devices import Device, Placement, place_ranks, visible_gpus
from dsbatch.launching.launcher import launch
from dsbatch.records.json_io import write_json
from dsbatch.reports.tables import table
from dsbatch.terminal import console, plain, say
from dsbatch.units import counted
from scripts.gpu_check.checks import CHECKS, Check
from scripts.gpu_check.result import Result

_ROOT = Path(__file__).parents[2]
_HUNG_SECONDS = 420
"""For one launch or command, so that a hang under NCCL still ends in a report."""
_STYLES = {"passed": "green", "missed": "yellow", "failed": "red"}
Row = dict[str, Any]


def main() -> None:
    parser = argparse.ArgumentParser(prog="make gpu-check ARGS=...", description=__doc__)
    parser.add_argument("--device", type=Device, default=Device.AUTO, metavar="auto|cpu|cuda")
    parser.add_argument("--only", metavar="TEXT", default="", help="run the checks whose name has this text")
    parser.add_argument("-o", "--output", type=Path, default=Path("runs/gpu-check.json"), metavar="FILE")
    arguments = parser.parse_args()
    if not (checks := [check for check in CHECKS if arguments.only.lower() in check.name.lower()]):
        parser.error(f"no check has that in its name: {'; '.join(check.name for check in CHECKS)}")
    check_writable(arguments.output.parent)
    device = place_ranks(1, arguments.device)
    gpus = len(visible_gpus()) if device.kind == "cuda" else 0
    if gpus == 1:
        os.environ[SHARE_GPU_VARIABLE] = "1"
    log = arguments.output.with_suffix(".log")
    log.parent.mkdir(parents=True, exist_ok=True)
    log.write_text("")
    where = f"on {counted(min(gpus, 2), 'GPU')}" if gpus else "on CPU ranks"
    if device.note:
        say(f"{device.note.rpartition(':')[0]}.")
    say(f"Running {counted(len(checks), 'check')} {where}. Their output goes to {log}.")

    start, rows = time.monotonic(), []
    with tempfile.TemporaryDirectory(prefix="dsbatch-") as scratch:
        for row in _run(checks, Device(device.kind), gpus, Path(scratch), log):
            say(f"{row['name']}: {row['status']}", "dim")
            rows.append(row)
    machines = [machine for row in rows if (machine := row.pop("machine", None))]
    lines = log.read_text(errors="replace").splitlines()
    report = {
        "ok": all(row["status"] != "failed" for row in rows),
        "device": device.kind,
        "gpus": gpus,
        "ranks_share_a_gpu": gpus == 1,
        "driver": nvml.driver_version(),
        "machine": next(iter(machines), None),
        "seconds": round(time.monotonic() - start),
        "checks": rows,
        "warnings": sorted({line.strip()[:300] for line in lines if re.search("(?i)warning", line)})[:20],
    }
    write_json(arguments.output, report)
    _print(report, arguments.output)
    sys.exit(0 if report["ok"] else 1)


def _run(checks: Sequence[Check], device: Device, gpus: int, folder: Path, log: Path) -> Iterator[Row]:
    for ranks in dict.fromkeys(check.ranks for check in checks):
        pending = [check for check in checks if check.ranks == ranks]
        while pending:
            if ranks:
                rows = _in_ranks(pending, place_ranks(ranks, device), folder, log)
            else:
                rows = [_in_parent(pending[0], device, gpus, folder, log)]
            pending = pending[len(rows) :]
            yield from rows


def _in_ranks(checks: Sequence[Check], placement: Placement, folder: Path, log: Path) -> list[Row]:
    """The rows up to the first check that ended the launch."""
    program = ["--module", "scripts.gpu_check.ranks", str(folder), *(check.function for check in checks)]
    path = os.pathsep.join(filter(None, [str(_ROOT), os.environ.get("PYTHONPATH")]))
    failure = ""
    rows: list[Row] = []
    try:
        with _logged(log):
            launch(program, placement, variables={"PYTHONPATH": path})
    except DsbatchError as error:
        failure = str(error)
    for check in checks:
        if not (saved := folder / f"{check.function}.json").exists():
            return [*rows, _failed(check, failure)]
        rows.append({"name": check.name, **json.loads(saved.read_text())})
    if failure:  # In the shutdown, after the last check.
        rows[-1] = _failed(checks[-1], failure)
    return rows


def _in_parent(check: Check, device: Device, gpus: int, folder: Path, log: Path) -> Row:
    start = time.monotonic()
    try:
        with _logged(log):
            module, _, name = check.function.partition(".")
            result = getattr(import_module(f"scripts.gpu_check.{module}"), name)(device.value, gpus, folder)
    except DsbatchError as error:
        return _failed(check, str(error))
    return {"name": check.name, **asdict(result), "seconds": time.monotonic() - start}


def _failed(check: Check, error: str) -> Row:
    last_line = error.strip().rpartition("\n")[2][:300]
    return {"name": check.name, **asdict(Result("failed", last_line, {"error": error[-4000:]}))}


@contextmanager
def _logged(log: Path) -> Iterator[None]:
    """Send all output of child processes to the log, and end the block if it hangs."""

    def give_up(*_: object) -> None:
        raise DsbatchError(f"It had not ended after {_HUNG_SECONDS} s.")

    usual = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with log.open("ab") as file:
        for descriptor in usual:
            os.dup2(file.fileno(), descriptor)
    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(_HUNG_SECONDS)
    try:
        yield
    finally:
        signal.alarm(0)
        for descriptor, copy in usual.items():
            os.dup2(copy, descriptor)
            os.close(copy)


def _print(report: dict[str, Any], output: Path) -> None:
    rows = table("check", "result", "found", text_columns=("check", "result", "found"))
    for row in report["checks"]:
        rows.add_row(
            plain(row["name"]), plain(row["status"], _STYLES.get(row["status"], "")), plain(row["summary"])
        )
    console().print("", rows, "")
    if machine := report["machine"]:
        say(f"{machine['device_name']}, PyTorch {machine['torch']}, DeepSpeed {machine['deepspeed']}.")
    if report["device"] == "cpu":
        say("This was the short form on CPU ranks. It shows nothing about a GPU.", "yellow")
    elif report["ranks_share_a_gpu"]:
        say("Checks on two ranks shared one GPU, so their results are real and their times are not.")
    say(f"It took {report['seconds']} s. For a bug report, paste {output}.", "bold")


if __name__ == "__main__":
    try:
        main()
    except DsbatchError as error:
        say(str(error), "red", stderr=True)
        sys.exit(error.exit_code)
    except KeyboardInterrupt:
        sys.exit(130)
