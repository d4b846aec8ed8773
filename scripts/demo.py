"""`make demo`: a pipeline learns digits. It moves a bad cut, and follows a budget that drops and recovers."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

from dsbatch.launching.devices import visible_gpus
from dsbatch.records.candidates import read_candidates
from dsbatch.terminal import say
from dsbatch.units import MIB

RUN, SWEEP = Path("runs/demo/train"), Path("runs/demo/sweep")
DROP_STEP, RETURN_STEP = 20, 32


def dsbatch(*arguments: str, quiet: bool = False) -> None:
    say(f"$ dsbatch {shlex.join(arguments)}", "dim")
    command = [sys.executable, "-m", "dsbatch", *arguments]
    if code := subprocess.run(command, stdout=subprocess.DEVNULL if quiet else None).returncode:
        sys.exit(code)


def budget_schedule() -> str:
    """For rank 0: ample, too little for the fastest sizes, and ample again, by this machine's own peaks."""
    candidates = read_candidates(SWEEP)[0]
    if failed := [candidate.error for candidate in candidates if not candidate.has_figures]:
        sys.exit(failed[0])
    peaks = {candidate.micro_batch: (candidate.peak_bytes or [0])[0] // MIB for candidate in candidates}
    ample, tight = f"{round(1.2 * peaks[128])}MiB", f"{max(peaks[64] + 10, peaks[16] + 40)}MiB"
    return json.dumps([[[0, ample], [DROP_STEP, tight], [RETURN_STEP, ample]], ample], separators=(",", ":"))


def main() -> None:
    job = ["--config", "demo", "--gpus", "2", "--overwrite"]
    if len(visible_gpus()) < 2:
        job += ["--device", "cpu"]

    say("\n1. Measure four micro-batches at a good cut, to learn what memory they take here.", "bold")
    sizes = ["--micro-batches", "16,64,128,256", "--steps", "3"]
    dsbatch("sweep", *job, "--set", "dsbatch.cuts=[6]", *sizes, "-o", str(SWEEP), quiet=True)
    say(
        f"\n2. Train from a bad cut. Rank 0's budget is low from step {DROP_STEP} until step {RETURN_STEP}.",
        "bold",
    )
    monitor = [
        "--set",
        "dsbatch.monitor.move_cuts=true",
        "--set",
        f"dsbatch.monitor.memory_budget={budget_schedule()}",
    ]
    dsbatch("train", *job, "--set", "dsbatch.cuts=[2]", *monitor)
    say("\n3. The run's timeline, and the Pareto front of speed and memory.", "bold")
    dsbatch("report", str(RUN), str(SWEEP))
    dsbatch("report", str(RUN), str(SWEEP), "--html", str(RUN.with_name("report.html")))


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
