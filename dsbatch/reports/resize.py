"""The output of `dsbatch generate`: the sizes before and after, and warnings."""

from dsbatch.job_files.config_file import ConfigFile
from dsbatch.job_files.deepspeed.trainer import TrainerFlags
from dsbatch.job_files.job_file import Resized
from dsbatch.reports.tables import table
from dsbatch.terminal import console, one_line_of, say

_ROWS = {
    "global_batch": "global batch",
    "micro_batch": "micro-batch",
    "accumulation": "accumulation",
    "data_parallel": "data-parallel ranks",
    "tp": "tensor-parallel",
    "pp": "pipeline stages",
    "cp": "context-parallel",
}


def print_resize(resized: Resized, *, has_base: bool, stderr: bool) -> None:
    sizes = resized.sizes
    if has_base:
        rows = table("", "before", "after", text_columns=("",))
        for name, size in resized.after.items():
            old = resized.before.get(name)
            rows.add_row(_ROWS[name], str(old or "?"), str(size), style="" if old == size else "bold")
        console(stderr=stderr).print(rows)
    else:
        say(str(sizes), stderr=stderr)
    if has_base and isinstance(resized.job, ConfigFile):
        flags = TrainerFlags(sizes.micro_batch, sizes.accumulation)
        style = "bold" if resized.job.flags else "dim"
        say(f"With the Hugging Face Trainer, pass {flags}", style, stderr=stderr)
        say(f"With Lightning, set accumulate_grad_batches={sizes.accumulation}", "dim", stderr=stderr)
    print_warnings(resized.warnings, stderr=stderr)


def print_warnings(warnings: list[str], *, stderr: bool) -> None:
    for warning in warnings:
        say(one_line_of(f"warning: {warning}"), "yellow", stderr=stderr)
