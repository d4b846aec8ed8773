"""`dsbatch generate --memory`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from dsbatch.cli.fit import own_estimate
from dsbatch.errors import DsbatchError
from dsbatch.jobs.fit.workload import Given
from dsbatch.jobs.generating import Generated
from dsbatch.jobs.kinds.generating import GeneratedJob
from dsbatch.jobs.layout import Layout
from dsbatch.jobs.trainer import TrainerFlags
from dsbatch.terminal import one_line_of, say
from dsbatch.units import format_bytes

Made = TypeVar("Made", Generated, GeneratedJob)


@dataclass(frozen=True)
class MemoryLimit:
    budget: int
    """It is 0 without --memory."""
    given: Given
    layout: Layout

    def within(self, make: Callable[[dict[str, int]], Made], asked: dict[str, int]) -> Made:
        """What `make` gives at the largest micro-batch that fits. A given micro-batch only gets a warning."""
        if not self.budget:
            return make(asked)
        from dsbatch.planning.fit.choices import Fit, is_safe
        from dsbatch.planning.fit.verdict import OTHER_SETTINGS, verdict

        made: Made = make(asked)
        job = made.document if isinstance(made, Generated) else made.job
        has_auto = isinstance(made, Generated) and made.is_for_trainer
        flags = TrainerFlags(made.sizes.micro_batch, made.sizes.accumulation) if has_auto else None
        fit: Fit = own_estimate(job, self.layout, self.given, flags, self.budget)
        remarks: list[str] = [*fit.summary.notes]
        warnings: list[str] = [*fit.summary.caveats]
        if asked.keys() & {"micro_batch", "accumulation"}:
            (remarks if fit.fits else warnings).insert(0, verdict(fit))
        else:
            most = asked.get("max_micro_batch", made.sizes.per_rank)
            if not (
                best := next(
                    (each for each in fit.ordered if is_safe(each) and each.micro_batch <= most), None
                )
            ):
                fix = "Choose one with --micro-batch." if fit.summary.largest_micro_batch else OTHER_SETTINGS
                lead = "No micro-batch is known to fit, so nothing is written."
                raise DsbatchError(" ".join([lead, verdict(fit), *warnings, fix]))
            made = make({"global_batch": made.sizes.global_batch, "max_micro_batch": best.micro_batch})
            need, budget = format_bytes(best.highest_peak_bytes), format_bytes(self.budget)
            remarks.insert(
                0, f"Micro-batch {best.micro_batch} fits: it needs an estimated {need} of {budget}."
            )
        for remark in remarks:
            say(one_line_of(remark), stderr=True)
        return replace(made, warnings=[*made.warnings, *warnings])
