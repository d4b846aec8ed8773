"""`make demo`: a two-stage pipeline learns digits while its memory budget drops and comes back."""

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
    """Ample, then too little for the faster sizes, then ample again, by this machine's own peaks."""
    candidates = read_candidates(SWEEP)[0]
    if failed := [candidate.error for candidate in candidates if not candidate.has_figures]:
        sys.exit(failed[0])
    peaks = {candidate.micro_batch: candidate.highest_peak_bytes // MIB for candidate in candidates}
    ample, tight = f"{round(1.15 * peaks[128])}MiB", f"{max(peaks[64] - 2, peaks[16] + 30)}MiB"
    return json.dumps([[0, ample], [DROP_STEP, tight], [RETURN_STEP, ample]], separators=(",", ":"))


def main() -> None:
    job = ["--config", "demo", "--gpus", "2", "--overwrite"]
    if len(visible_gpus()) < 2:
        job += ["--device", "cpu"]

    say("\n1. Measure four micro-batches, to learn what memory they take here.", "bold")
    dsbatch("sweep", *job, "--micro-batches", "16,64,128,256", "--steps", "3", "-o", str(SWEEP), quiet=True)
    say(f"\n2. Train. The budget drops at step {DROP_STEP} and comes back at step {RETURN_STEP}.", "bold")
    dsbatch("train", *job, "--set", f"dsbatch.monitor.memory_budget={budget_schedule()}")
    say("\n3. The run's timeline, and the Pareto front of speed and memory.", "bold")
    dsbatch("report", str(RUN), str(SWEEP))
    dsbatch("report", str(RUN), str(SWEEP), "--html", str(RUN.with_name("report.html")))


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
