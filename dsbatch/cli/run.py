"""`dsbatch run`."""

import os
import tempfile
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from dsbatch.errors import DsbatchError, UnreadableError
from dsbatch.launching.foreground import run_in_foreground
from dsbatch.launching.trainer_hook import with_hook
from dsbatch.policy.budget import Budget
from dsbatch.policy.loss_kinds import check_loss_kind
from dsbatch.policy.speedups import parse_speedups
from dsbatch.terminal import say

_NO_TRAINER = (
    "No Trainer started on this machine, so nothing was monitored here. If the command did run Hugging "
    "Face's Trainer or Megatron's here, check that it keeps PYTHONPATH: a script must add to it, and not "
    "replace it."
)


def run(
    words: Annotated[
        list[str],
        Argument(
            metavar="-- COMMAND...", help="A command that trains with Hugging Face's Trainer or Megatron's."
        ),
    ],
    memory_budget: Annotated[
        str | None,
        Option(
            metavar="SIZE", help="The budget per rank: a size, or a percentage of the device. Default: 90%."
        ),
    ] = None,
    output: Annotated[
        Path | None,
        Option(
            "-o",
            "--output",
            metavar="DIR",
            help="The directory for the records. Default: dsbatch/ in the Trainer's output_dir, or in "
            "Megatron's --save.",
        ),
    ] = None,
    loss_kind: Annotated[
        str,
        Option(
            metavar="KIND",
            help="sample_mean, token_mean or sum declares a loss that dsbatch cannot read. approximate "
            "regroups whatever the loss, and as_loaded never does.",
        ),
    ] = "auto",
    speedups: Annotated[
        str,
        Option(
            metavar="NAMES",
            help="auto keeps those that measure faster. Or none, or a list with commas out of "
            "checkpointing, chunked_loss, packing and zero.",
        ),
    ] = "auto",
) -> None:
    """Run a command with the monitor in each Hugging Face Trainer or Megatron trainer that it starts."""
    try:
        if memory_budget is not None:
            Budget.parse(memory_budget)
    except DsbatchError as error:
        raise UnreadableError(
            f"--memory-budget {memory_budget} is not a size. Write it like 70GiB or 90%."
        ) from error
    names = {"auto": "auto", "none": []}.get(speedups, [name.strip() for name in speedups.split(",")])
    try:
        check_loss_kind(loss_kind)
        parse_speedups(names)
    except DsbatchError as error:
        raise UnreadableError(str(error)) from error
    with tempfile.TemporaryDirectory(prefix="dsbatch-") as scratch:
        news, directory = Path(scratch, "news"), output and str(output.absolute())
        environment = with_hook(
            os.environ,
            memory_budget=memory_budget,
            output_dir=directory,
            loss_kind=loss_kind,
            speedups=names,
            news_file=str(news),
        )
        try:
            code = run_in_foreground(words, environment)
        except OSError as error:
            say(f"Cannot start {words[0]}: {error.strerror}.", "red", stderr=True)
            raise Exit(127 if isinstance(error, FileNotFoundError) else 126) from None
        lines = news.read_text(errors="replace").splitlines() if news.exists() else [_NO_TRAINER]
    for line in dict.fromkeys(lines):
        say(f"dsbatch: {line}", "yellow", stderr=True)
    raise Exit(code)
