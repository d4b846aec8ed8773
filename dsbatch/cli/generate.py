"""`dsbatch generate`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from dsbatch.cli import options
from dsbatch.cli.options import size_option
from dsbatch.errors import UnreadableError
from dsbatch.files import write_atomically
from dsbatch.jobs.cluster import total_gpus
from dsbatch.jobs.generating import Origin, new_config, resized_config
from dsbatch.jobs.layout import Layout
from dsbatch.jobs.reading import read_document, read_template
from dsbatch.jobs.trainer import TrainerFlags
from dsbatch.reports.resize import print_resize
from dsbatch.terminal import console, plain, say


def generate(
    gpus: options.AnyGpus = None,
    nodes: options.Nodes = None,
    gpus_per_node: options.PerNode = None,
    hostfile: options.Hostfile = None,
    pp: options.Pp = None,
    tp: options.Tp = None,
    cp: options.Cp = None,
    global_batch: Annotated[int | None, size_option(text="Samples in one optimizer step.")] = None,
    micro_batch: Annotated[int | None, size_option(text="Samples in one forward pass on one rank.")] = None,
    max_micro_batch: Annotated[
        int | None, size_option(text="Take the largest micro-batch up to this.")
    ] = None,
    accumulation: Annotated[int | None, size_option(text="Micro-batches in one optimizer step.")] = None,
    base: Annotated[str | None, Option(metavar="FILE", help="Change just the sizes of this config.")] = None,
    template: Annotated[str | None, Option(metavar="NAME", help="Start from a shipped config.")] = None,
    from_gpus: Annotated[int | None, size_option(text="The GPUs that the base was written for.")] = None,
    trainer_micro_batch: options.TrainerMicroBatch = None,
    trainer_accumulation: options.TrainerAccumulation = None,
    resolve_auto: Annotated[bool, Option("--resolve-auto", help='Write numbers over "auto" sizes.')] = False,
    output: Annotated[Path | None, Option("-o", "--output", help="Write here, not to stdout.")] = None,
    in_place: Annotated[bool, Option("--in-place", help="Replace the base, atomically.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Write a config whose sizes satisfy global = micro × accumulation × data-parallel."""
    layout = Layout(total_gpus(gpus, nodes, gpus_per_node, hostfile), pp, tp, cp)
    origin = Origin(from_gpus, TrainerFlags.given(trainer_micro_batch, trainer_accumulation))
    for is_wrong, message in (
        (not layout.gpus, "The sizes depend on the number of GPUs. Give --gpus or --hostfile."),
        (base and template, "--base and --template are two starting points. Give one."),
        (micro_batch and max_micro_batch, "--micro-batch leaves --max-micro-batch no choice. Give one."),
        (in_place and (output or not base), "--in-place replaces the --base file. Give that, and no -o."),
        (origin != Origin() and not base, "--from-gpus and the Trainer's flags describe a --base. Give one."),
    ):
        if is_wrong:
            raise UnreadableError(message)
    flags = {
        "global_batch": global_batch,
        "micro_batch": micro_batch,
        "max_micro_batch": max_micro_batch,
        "accumulation": accumulation,
    }
    asked = {name: size for name, size in flags.items() if size}
    start = read_document(base) if base else read_template(template) if template else None
    made = (
        resized_config(start, layout, asked, origin, resolve_auto=resolve_auto)
        if start
        else new_config(layout, asked)
    )

    if target := Path(base) if base and in_place else output:
        write_atomically(target, made.document.to_bytes())
    if as_json:
        trainer = TrainerFlags(made.sizes.micro_batch, made.sizes.accumulation)
        facts = {"before": made.before, "trainer_flags": str(trainer).split(), "warnings": made.warnings}
        options.print_json({"ok": True, **made.sizes.as_dict(), **facts, "config": made.document.data})
        return
    if not target and sys.stdout.isatty():
        text = made.document.text.replace("\r\n", "\n").expandtabs(4).rstrip()
        console().print(plain(text), soft_wrap=True)  # No escape in it may act.
    elif not target:
        sys.stdout.buffer.write(made.document.to_bytes())
        sys.stdout.flush()
    print_resize(made, has_base=bool(base), stderr=not target)
    if target:
        say(f"Wrote {target}.")
