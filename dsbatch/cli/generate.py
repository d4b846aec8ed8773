"""`dsbatch generate`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from dsbatch.cli.options import AsJson, Cp, Gpus, Pp, Tp, print_json, size_option
from dsbatch.errors import DsbatchError, UnreadableError
from dsbatch.files import write_atomically
from dsbatch.jobs import checking
from dsbatch.jobs.generating import new_config, resized_config
from dsbatch.jobs.reading import read_document, read_template
from dsbatch.jobs.sizes import Layout
from dsbatch.terminal import say


def generate(
    gpus: Gpus,
    pp: Pp = None,
    tp: Tp = None,
    cp: Cp = None,
    global_batch: Annotated[int | None, size_option(text="Samples in one optimizer step.")] = None,
    micro_batch: Annotated[int | None, size_option(text="Samples in one forward pass on one rank.")] = None,
    max_micro_batch: Annotated[
        int | None, size_option(text="Take the largest micro-batch up to this.")
    ] = None,
    accumulation: Annotated[int | None, size_option(text="Micro-batches in one optimizer step.")] = None,
    base: Annotated[str | None, Option(metavar="FILE", help="Change just the sizes of this config.")] = None,
    template: Annotated[str | None, Option(metavar="NAME", help="Start from a shipped config.")] = None,
    output: Annotated[Path | None, Option("-o", "--output", help="Write here, not to stdout.")] = None,
    as_json: AsJson = False,
) -> None:
    """Write a config whose sizes satisfy global = micro × accumulation × data-parallel."""
    if base and template:
        raise UnreadableError("--base and --template are two starting points. Give one.")
    if micro_batch and max_micro_batch:
        raise UnreadableError("--micro-batch leaves --max-micro-batch nothing to choose. Give one.")
    flags = {
        "global_batch": global_batch,
        "micro_batch": micro_batch,
        "max_micro_batch": max_micro_batch,
        "accumulation": accumulation,
    }
    asked = {name: size for name, size in flags.items() if size}
    layout = Layout(gpus, pp, tp, cp)
    start = read_document(base) if base else read_template(template) if template else None
    made = resized_config(start, layout, asked) if start else new_config(layout, asked)
    if errors := checking.check(made.document, layout).errors:
        raise DsbatchError("\n".join(f"{made.document.name}: {error.message}" for error in errors))

    if output:
        write_atomically(output, made.document.to_bytes())
    if as_json:
        print_json({"ok": True, **made.sizes.as_dict(), "config": made.document.data})
        return
    if not output:
        sys.stdout.buffer.write(made.document.to_bytes())
        sys.stdout.flush()
    say(f"{output}: {made.sizes}" if output else str(made.sizes), stderr=not output)
