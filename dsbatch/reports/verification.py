"""The result of `dsbatch verify`."""

from dsbatch.reports.tables import table
from dsbatch.terminal import console, say
from dsbatch.units import counted
from dsbatch.verify.record import Verification


def print_verification(result: Verification) -> None:
    cuts = f" cut at {result.cuts}" if result.cuts else ""
    say(
        f"{counted(result.stages, 'stage')}{cuts}, {counted(result.data_parallel, 'data-parallel rank')}",
        "bold",
    )
    rows = table(
        "step",
        "micro",
        "loss",
        "plain loss",
        "max relative update error",
        "against one batch",
        " ",
        text_columns=(" ",),
    )
    for number, step in enumerate(result.steps):
        losses = ("not finite" if loss is None else f"{loss:.6f}" for loss in (step.loss, step.plain_loss))
        verdict = "same" if step.ok else "differs"
        errors = (
            "-" if each is None else f"{each:.1e}" for each in (step.largest_error, step.whole_batch_error)
        )
        rows.add_row(str(number), str(step.micro_batch), *losses, *errors, verdict)
    console().print(rows)
    for note in result.notes:
        say(note, "dim")
    if result.ok:
        say(
            f"The loss, and the updates of {counted(result.parameters, 'parameter')}, match plain PyTorch.",
            "bold green",
        )
        return
    number, step = next((number, step) for number, step in enumerate(result.steps) if not step.ok)
    if step.grouping:
        say(f"The result depends on how a step's samples are grouped. {step.grouping}", "bold red")
    if not step.loss_matches:
        say(f"In step {number} the loss differs, so the bug is in the forward pass or the data.", "red")
    if step.differences:
        first, last = step.differences[0], step.differences[-1]
        say(
            f"The first layer that differs is {first.layer}, in step {number}: the update of "
            f"{first.parameter} is off by {first.error:.0%}, "
            f"and its norm is {first.scale:.3g} times plain PyTorch's.",
            "bold red",
        )
        if last.layer != first.layer:
            say(
                f"The last layer that differs is {last.layer} ({last.parameter}). "
                "A bug in the backward pass would start there.",
                "red",
            )
