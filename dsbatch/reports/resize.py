"""The output of `dsbatch generate`: the sizes before and after, and warnings."""

from dsbatch.jobs.generating import Generated
from dsbatch.jobs.trainer import TrainerFlags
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


def print_resize(made: Generated, *, has_base: bool, stderr: bool) -> None:
    sizes = made.sizes
    if has_base:
        print_changes(made.before, sizes.as_dict(), stderr=stderr)
        flags = TrainerFlags(sizes.micro_batch, sizes.accumulation)
        style = "bold" if made.is_for_trainer else "dim"
        say(f"With the Hugging Face Trainer, pass {flags}", style, stderr=stderr)
        say(f"With Lightning, set accumulate_grad_batches={sizes.accumulation}", "dim", stderr=stderr)
    else:
        say(str(sizes), stderr=stderr)
    print_warnings(made.warnings, stderr=stderr)


def print_changes(before: dict[str, int], after: dict[str, int], *, stderr: bool) -> None:
    rows = table("", "before", "after", text_columns=("",))
    for name, size in after.items():
        old = before.get(name)
        rows.add_row(_ROWS[name], str(old or "?"), str(size), style="" if old == size else "bold")
    console(stderr=stderr).print(rows)


def print_warnings(warnings: list[str], *, stderr: bool) -> None:
    for warning in warnings:
        say(one_line_of(f"warning: {warning}"), "yellow", stderr=stderr)
