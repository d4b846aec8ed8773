"""`dsbatch generate`."""

import sys
from dataclasses import replace
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from dsbatch.cli import options
from dsbatch.cli.options import size_option
from dsbatch.errors import UnreadableError
from dsbatch.files import write_atomically
from dsbatch.jobs.cluster import total_gpus
from dsbatch.jobs.generating import Origin, new_config, resized_config
from dsbatch.jobs.layout import Layout
from dsbatch.jobs.reading import is_script, read_document, read_template, read_text
from dsbatch.jobs.trainer import TrainerFlags
from dsbatch.records.ownership import check_export
from dsbatch.reports.resize import print_changes, print_resize, print_warnings
from dsbatch.terminal import console, plain, say


class Format(str, Enum):
    DEEPSPEED = "deepspeed"
    MEGATRON = "megatron"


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
        int | None, size_option(text="Use the largest valid micro-batch up to this size.")
    ] = None,
    accumulation: Annotated[int | None, size_option(text="Micro-batches in one optimizer step.")] = None,
    base: Annotated[
        str | None,
        Option(metavar="FILE", help="An existing config or Megatron script. Only its sizes are changed."),
    ] = None,
    template: Annotated[str | None, Option(metavar="NAME", help="Start from a shipped config.")] = None,
    from_gpus: Annotated[int | None, size_option(text="The world size that --base was written for.")] = None,
    trainer_micro_batch: options.TrainerMicroBatch = None,
    trainer_accumulation: options.TrainerAccumulation = None,
    resolve_auto: Annotated[
        bool, Option("--resolve-auto", help='Replace "auto" sizes with numbers.')
    ] = False,
    env: options.Environment = None,
    form: Annotated[
        Format, Option("--format", help="With megatron, also print Megatron's flags.")
    ] = Format.DEEPSPEED,
    output: Annotated[
        Path | None, Option("-o", "--output", help="Write to this file instead of stdout.")
    ] = None,
    in_place: Annotated[bool, Option("--in-place", help="Replace the --base file atomically.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Write a config whose sizes satisfy global = micro × accumulation × data-parallel."""
    layout = Layout(total_gpus(gpus, nodes, gpus_per_node, hostfile), pp, tp, cp)
    origin = Origin(from_gpus, TrainerFlags.given(trainer_micro_batch, trainer_accumulation))
    script = next((name for name in (base, template) if name and is_script(name)), None)
    for is_wrong, message in (
        (
            not layout.gpus and not script,
            "The sizes depend on the number of GPUs. Give --gpus or --hostfile.",
        ),
        (base and template, "--base and --template are mutually exclusive. Give one."),
        (
            micro_batch and max_micro_batch,
            "--micro-batch and --max-micro-batch are mutually exclusive. Give one.",
        ),
        (in_place and (output or not base), "--in-place replaces the --base file. Give --base, and no -o."),
        (
            origin != Origin() and not base,
            "--from-gpus and the Trainer's flags describe an existing file. Add --base.",
        ),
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
    target = Path(base) if base and in_place else output
    if output:
        _check_output(output, hostfile)
    if script:
        _generate_script(
            script, options.pairs("--env", env), layout, asked, from_gpus, target, as_json=as_json
        )
        return
    start = read_document(base) if base else read_template(template) if template else None
    made = (
        resized_config(start, layout, asked, origin, resolve_auto=resolve_auto)
        if start
        else new_config(layout, asked)
    )

    facts: dict[str, Any] = {"before": made.before, "warnings": made.warnings}
    if form is Format.MEGATRON:
        from dsbatch.jobs.megatron.generating import new_flags

        facts["megatron_flags"] = new_flags(replace(layout, **layout.splits(made.document.data)), made.sizes)
        if not as_json:
            print(*facts["megatron_flags"], flush=True)
    _write_output(made.document.text, made.document.encoding, target, None, as_json=as_json)
    if as_json:
        facts["trainer_flags"] = str(TrainerFlags(made.sizes.micro_batch, made.sizes.accumulation)).split()
        options.print_json({"ok": True, **made.sizes.as_dict(), **facts, "config": made.document.data})
        return
    uses_stderr = not target or form is Format.MEGATRON
    print_resize(made, has_base=bool(base), stderr=uses_stderr)
    if target:
        say(f"Wrote {target}.", stderr=uses_stderr)


def _generate_script(
    name: str,
    environment: dict[str, str],
    layout: Layout,
    asked: dict[str, int],
    from_gpus: int | None,
    target: Path | None,
    *,
    as_json: bool,
) -> None:
    from dsbatch.jobs.megatron.generating import resized_script
    from dsbatch.jobs.megatron.script import read_script
    from dsbatch.jobs.scripts.embedded import inputs_of

    script = read_script(name, environment)
    if target:
        check_export(target, inputs_of(script))
    made = resized_script(script, layout, asked, from_gpus)
    _write_output(made.script.text, made.script.encoding, target, Path(name), as_json=as_json)
    if as_json:
        facts = {"before": made.before, "warnings": made.warnings, "script": made.script.text}
        options.print_json({"ok": True, **made.after, **facts})
        return
    print_changes(made.before, made.after, stderr=not target)
    print_warnings(made.warnings, stderr=not target)
    if target:
        say(f"Wrote {target}.")


def _check_output(output: Path, hostfile: str | None) -> None:
    """`-o` may replace an earlier config or script, as that is what it writes, but no other kind of file."""
    check_export(output, [hostfile])
    if output.is_file():
        try:
            read_text(str(output), "")
        except UnreadableError as error:
            raise UnreadableError(
                f"{output} is not a config or a script, so -o does not replace it. Choose another path."
            ) from error


def _write_output(text: str, encoding: str, target: Path | None, like: Path | None, *, as_json: bool) -> None:
    if target:
        write_atomically(target, text.encode(encoding), like)
    elif not as_json and sys.stdout.isatty():
        shown = text.replace("\r\n", "\n").expandtabs(4).rstrip()
        console().print(plain(shown), soft_wrap=True)  # So that the terminal runs no escape sequence in it.
    elif not as_json:
        sys.stdout.buffer.write(text.encode(encoding))
        sys.stdout.flush()
