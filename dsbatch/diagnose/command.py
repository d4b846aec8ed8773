"""Time a job on all its ranks and on a single rank, and identify its bottleneck."""

import os
from dataclasses import replace
from functools import partial
from typing import Any

from dsbatch.batch import Sizes
from dsbatch.diagnose.bottlenecks import causes
from dsbatch.diagnose.diagnosis import Diagnosis
from dsbatch.diagnose.record import DiagnosisRuns
from dsbatch.errors import DsbatchError
from dsbatch.job_files.job import Job
from dsbatch.job_files.settings import with_layout, with_options
from dsbatch.job_files.sizes import stated_sizes
from dsbatch.launching.devices import Placement
from dsbatch.launching.requests import RESULT_FILE, DiagnoseRequest
from dsbatch.launching.tasks import run_task
from dsbatch.records import json_io


def diagnose(job: Job, placement: Placement, steps: int) -> Diagnosis:
    config, notes = with_options(job.config, {}), []
    if config["dsbatch"].pop("monitor", None) is not None:
        notes.append("The job was timed at its starting sizes. In training, its monitor may change them.")
    found = _timed_runs(config, placement, DiagnoseRequest(steps), {}, notes)
    own = found.runs[0]
    alone = own if len(placement.slots) == 1 else None
    if not alone:
        total = own.sizes.global_batch if "global_batch" in stated_sizes(config) else own.sizes.per_rank
        single = with_layout(config, Sizes(own.micro_batch, total // own.micro_batch, 1), 1, None)
        # Keep the threads per rank: a single CPU rank would otherwise use all cores, and skew the speed-up.
        threads = {
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(found.machine["threads_per_rank"]))
        }
        try:
            one = replace(placement, slots=placement.slots[:1])
            alone = _timed_runs(
                single, one, DiagnoseRequest(steps, with_variants=False), threads, notes
            ).runs[0]
        except DsbatchError as error:
            notes.append(f"The job does not run on one rank, so the speed-up is unknown. {error}")
    return Diagnosis(found, alone, causes(found), notes)


def _timed_runs(
    config: dict[str, Any],
    placement: Placement,
    request: DiagnoseRequest,
    variables: dict[str, str],
    notes: list[str],
) -> DiagnosisRuns:
    note = partial(notes.append, "A variant ran out of memory, so the remaining variants were not timed.")
    with run_task(config, request, placement, variables, note) as folder:
        return json_io.read_record(DiagnosisRuns, folder / RESULT_FILE)
