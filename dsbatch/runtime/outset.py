"""What a job leaves open at start-up, settled from a short profile: stages, cuts and first sizes."""

from dataclasses import dataclass, replace

from torch import distributed

from dsbatch.batch import Sizes, divisors
from dsbatch.jobs.budget import Budget
from dsbatch.jobs.job import Job
from dsbatch.jobs.sizes import stage_choices
from dsbatch.planning.planner import Planner, profile_sizes
from dsbatch.records import Candidate
from dsbatch.runtime.collectives import gather
from dsbatch.runtime.memory import make_meter
from dsbatch.runtime.preparation import Prepared
from dsbatch.runtime.profiling.parts import profile_parts

_TIMING_SECONDS = 1.5


@dataclass(frozen=True)
class Outset:
    job: Job
    """With its stages, cuts and first sizes."""
    expected: list[Candidate]
    """For the monitor: the prediction at each micro-batch, with these cuts."""


def plan_outset(job: Job, prepared: Prepared) -> Outset:
    is_monitored = job.monitor is not None
    if not (is_monitored or job.has_auto_stages or (job.stages > 1 and not job.cuts)):
        return Outset(job, [])
    layouts = {job.stages: job.sizes}
    if job.has_auto_stages:
        choices = stage_choices(job.config, distributed.get_world_size()).items()
        layouts |= {stages: sizes for stages, sizes in choices if stages <= prepared.most_stages(job)}
    least = prepared.least_micro_batch
    options = {
        stages: _resizes(sizes, least) if is_monitored else [sizes] for stages, sizes in layouts.items()
    }

    meter, budget = make_meter(), Budget.parse(job.memory_budget or "100%")
    own = min(budget.at(0, meter.device_bytes), meter.reachable_bytes())
    budgets = [int(amount) for amount in gather([own])[0]]
    sizes = profile_sizes({each.micro_batch for listed in options.values() for each in listed}, 3)
    planner = Planner(profile_parts(job, prepared, sizes, [], _TIMING_SECONDS, own), budgets)

    found = [
        planner.predict(stages, each, cuts=job.cuts) for stages, listed in options.items() for each in listed
    ]
    fitting = [candidate for candidate in found if candidate.fits]
    best = min(fitting, key=_seconds) if fitting else min(found, key=lambda each: each.highest_peak_bytes)
    cuts = best.cuts or []
    expected = [planner.predict(best.stages, each, cuts=cuts) for each in options[best.stages]]
    # The job's own micro-batch takes the first step, unless it is the planner's to choose or will not fit.
    start = layouts[best.stages]
    too_large = any(
        each.micro_batch == start.micro_batch > best.micro_batch and not each.fits for each in expected
    )
    if job.has_auto_stages or too_large:
        start = next(each for each in options[best.stages] if each.micro_batch == best.micro_batch)
    return Outset(job.laid_out(start, cuts), expected if is_monitored else [])


def _resizes(sizes: Sizes, least: int) -> list[Sizes]:
    per_rank = sizes.micro_batch * sizes.accumulation
    choices = [size for size in divisors(per_rank) if size >= least or size == sizes.micro_batch]
    return [replace(sizes, micro_batch=size, accumulation=per_rank // size) for size in choices]


def _seconds(candidate: Candidate) -> float:
    return candidate.seconds_per_step or 0.0
