"""Examine a job on its ranks and on one, and say what holds it back."""

import json
import os
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from dsbatch.batch import Sizes
from dsbatch.errors import DsbatchError, OutOfMemoryError
from dsbatch.jobs.job import Job
from dsbatch.jobs.settings import with_layout, with_options
from dsbatch.jobs.sizes import stated_sizes
from dsbatch.launching.devices import Placement
from dsbatch.launching.launcher import launch_job
from dsbatch.planning.bottlenecks import causes
from dsbatch.planning.diagnosis import Diagnosis
from dsbatch.records import json_io
from dsbatch.records.diagnosis import DiagnosisRuns


def diagnose(job: Job, placement: Placement, steps: int) -> Diagnosis:
    config, notes = with_options(job.config, {}), []
    if config["dsbatch"].pop("monitor", None) is not None:
        notes.append("This is the job at its starting sizes. Its monitor would go on to change them.")
    found = _examined(config, placement, {"steps": steps}, {}, notes)
    own = found.runs[0]
    alone = own if len(placement.slots) == 1 else None
    if not alone:
        total = own.sizes.global_batch if "global_batch" in stated_sizes(config) else own.sizes.per_rank
        single = with_layout(config, Sizes(own.micro_batch, total // own.micro_batch, 1), 1, None)
        # A lone CPU rank would take all cores, and be no measure of one rank's worth.
        threads = {
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(found.machine["threads_per_rank"]))
        }
        try:
            one = replace(placement, slots=placement.slots[:1])
            alone = _examined(single, one, {"steps": steps, "is_brief": True}, threads, notes).runs[0]
        except DsbatchError as error:
            notes.append(f"The job does not run on one rank, so there is no speed-up to give. {error}")
    return Diagnosis(found, alone, causes(found), notes)


def _examined(
    config: dict[str, Any],
    placement: Placement,
    orders: dict[str, Any],
    variables: dict[str, str],
    notes: list[str],
) -> DiagnosisRuns:
    with tempfile.TemporaryDirectory(prefix="dsbatch-") as scratch:
        result = Path(scratch, "result.json")
        flag = f"--examine={json.dumps({**orders, 'result': str(result)})}"
        try:
            launch_job(config, [flag], placement, subprocess.DEVNULL, variables)
        except OutOfMemoryError:
            if not result.exists():
                raise
            notes.append("A variant ran out of memory, so the later ones are missing.")
        return json_io.build(
            DiagnosisRuns, json_io.parse(json_io.read_text(result), result.name), result.name
        )
