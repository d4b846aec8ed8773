"""What `generate` made of a user's file."""

from dsbatch.jobs.generating import Generated
from dsbatch.jobs.trainer import TrainerFlags
from dsbatch.reports.tables import table
from dsbatch.terminal import console, one_line_of, say

_ROWS = {
    "global_batch": "global batch",
    "micro_batch": "micro-batch",
    "accumulation": "accumulation",
    "data_parallel": "data-parallel ranks",
}


def print_resize(made: Generated, *, has_base: bool, stderr: bool) -> None:
    sizes = made.sizes
    if has_base:
        rows = table("", "before", "after", text_columns=("",))
        for name, size in sizes.as_dict().items():
            old = made.before.get(name)
            rows.add_row(_ROWS[name], str(old or "?"), str(size), style="" if old == size else "bold")
        console(stderr=stderr).print(rows)
        flags = TrainerFlags(sizes.micro_batch, sizes.accumulation)
        style = "bold" if made.is_for_trainer else "dim"
        say(f"With the Hugging Face Trainer, pass {flags}", style, stderr=stderr)
        say(f"With Lightning, set accumulate_grad_batches={sizes.accumulation}", "dim", stderr=stderr)
    else:
        say(str(sizes), stderr=stderr)
    for warning in made.warnings:
        say(one_line_of(f"warning: {warning}"), "yellow", stderr=stderr)
