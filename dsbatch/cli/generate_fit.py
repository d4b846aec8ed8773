"""`dsbatch generate --memory`."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from dsbatch.cli.fit import own_estimate
from dsbatch.errors import DsbatchError
from dsbatch.fit.hugging_face.workload import Given
from dsbatch.job_files.config_file import ConfigFile
from dsbatch.job_files.job_file import Resized
from dsbatch.job_files.layout import Layout
from dsbatch.job_files.tools.tool_file import ToolFile
from dsbatch.terminal import one_line_of, say
from dsbatch.units import format_bytes


@dataclass(frozen=True)
class MemoryLimit:
    budget: int
    """It is 0 without --memory."""
    given: Given
    layout: Layout

    def within(self, make: Callable[[dict[str, int]], Resized], asked: dict[str, int]) -> Resized:
        """What `make` gives at the largest micro-batch that fits. A given micro-batch only gets a warning."""
        if not self.budget:
            return make(asked)
        from dsbatch.fit.hugging_face.choices import is_safe
        from dsbatch.fit.hugging_face.verdict import OTHER_SETTINGS, verdict

        made = make(asked)
        file = made.job
        if isinstance(file, ConfigFile):
            fit = own_estimate(file.source, self.layout, self.given, file.flags, self.budget)
        else:
            assert isinstance(file, ToolFile)
            fit = own_estimate(file.job, self.layout, self.given, None, self.budget)
        remarks: list[str] = [*fit.summary.notes]
        warnings: list[str] = [*fit.summary.caveats]
        if asked.keys() & {"micro_batch", "accumulation"}:
            (remarks if fit.fits else warnings).insert(0, verdict(fit))
        else:
            most = asked.get("max_micro_batch", made.sizes.per_rank)
            safe = filter(is_safe, fit.ordered)
            if not (best := next((choice for choice in safe if choice.micro_batch <= most), None)):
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
