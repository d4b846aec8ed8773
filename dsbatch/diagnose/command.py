"""Time a job on all its ranks and on a single rank, and identify its bottleneck."""

import os
from dataclasses import replace
from functools import partial

from dsbatch.batch import Sizes
from dsbatch.diagnose.bottlenecks import Judge
from dsbatch.diagnose.diagnosis import Diagnosis
from dsbatch.diagnose.record import DiagnosisRuns
from dsbatch.errors import DsbatchError
from dsbatch.job_files.job import Job
from dsbatch.job_files.settings import with_layout, with_options
from dsbatch.job_files.sizes import stated_sizes
from dsbatch.launching.devices import Placement
from dsbatch.launching.tasks import RESULT_FILE, run_task
from dsbatch.records.json_io import read_record

_RANKS = "dsbatch.diagnose.ranks"


def diagnose(job: Job, placement: Placement, steps: int) -> Diagnosis:
    config, notes = with_options(job.config, {}), []
    if config["dsbatch"].pop("monitor", None) is not None:
        notes.append("The job was timed at its starting sizes. In training, its monitor may change them.")
    note = partial(notes.append, "A variant ran out of memory, so the remaining variants were not timed.")
    with run_task(_RANKS, config, {"steps": steps}, placement, on_partial_result=note) as folder:
        found = read_record(DiagnosisRuns, folder / RESULT_FILE)
    own = found.runs[0]
    alone = own if len(placement.slots) == 1 else None
    if not alone:
        total = own.sizes.global_batch if "global_batch" in stated_sizes(config) else own.sizes.per_rank
        single = with_layout(config, Sizes(own.micro_batch, total // own.micro_batch, 1), 1, None)
        # Keep the threads per rank: a single CPU rank would otherwise use all cores, and skew the speed-up.
        threads = {
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(found.machine["threads_per_rank"]))
        }
        one = replace(placement, slots=placement.slots[:1])
        arguments = {"steps": steps, "with_variants": False}
        try:
            with run_task(_RANKS, single, arguments, one, threads, note) as folder:
                alone = read_record(DiagnosisRuns, folder / RESULT_FILE).runs[0]
        except DsbatchError as error:
            notes.append(f"The job does not run on one rank, so the speed-up is unknown. {error}")
    return Diagnosis(found, alone, Judge(found).causes(), notes)
