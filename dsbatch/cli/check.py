"""`dsbatch check`."""

from dataclasses import replace
from typing import Annotated, Any

from typer import Argument, Exit, Option

from dsbatch.cli import options
from dsbatch.errors import UnreadableError
from dsbatch.jobs import accelerate, checking
from dsbatch.jobs.cluster import total_gpus
from dsbatch.jobs.layout import Layout
from dsbatch.jobs.reading import is_script, read_document
from dsbatch.jobs.trainer import TrainerFlags
from dsbatch.reports.verdict import print_verdict, verdict_as_dict
from dsbatch.terminal import one_line_of, say


def check(
    files: Annotated[
        list[str],
        Argument(metavar="FILE...", help="DeepSpeed or accelerate configs, jobs, or Megatron scripts."),
    ],
    gpus: options.AnyGpus = None,
    nodes: options.Nodes = None,
    gpus_per_node: options.PerNode = None,
    hostfile: options.Hostfile = None,
    pp: options.Pp = None,
    tp: options.Tp = None,
    cp: options.Cp = None,
    trainer_micro_batch: options.TrainerMicroBatch = None,
    trainer_accumulation: options.TrainerAccumulation = None,
    env: options.Environment = None,
    deep: Annotated[
        bool, Option("--deep", help="Also validate with the installed DeepSpeed, which takes a few seconds.")
    ] = False,
    as_json: options.AsJson = False,
) -> None:
    """Check that DeepSpeed or Megatron accepts each file, or give the cause and the nearest valid sizes."""
    layout = Layout(total_gpus(gpus, nodes, gpus_per_node, hostfile), pp, tp, cp)
    flags = TrainerFlags.given(trainer_micro_batch, trainer_accumulation)
    if flags and not layout.gpus:
        raise UnreadableError(
            "The global batch of the Trainer's flags depends on the world size. Add --gpus."
        )
    results: list[dict[str, Any]] = []
    exit_code, environment = 0, options.pairs("--env", env)
    for name in files:
        try:
            result = (
                _check_script(name, layout, environment, is_quiet=as_json)
                if is_script(name)
                else _check_config(name, layout, flags, deep=deep, is_quiet=as_json)
            )
        except UnreadableError as error:
            say(one_line_of(str(error)), "red", stderr=True)
            results.append({"file": name, "ok": False, "error": str(error), "sizes": None, "findings": []})
            exit_code = error.exit_code
            continue
        exit_code = max(exit_code, int(not result["ok"]))
        results.append(result)
    if as_json:
        options.print_json({"ok": not exit_code, "files": results})
    raise Exit(exit_code)


def _check_script(
    name: str, layout: Layout, environment: dict[str, str], *, is_quiet: bool
) -> dict[str, Any]:
    from dsbatch.jobs.megatron.checking import check_script
    from dsbatch.jobs.megatron.script import read_script
    from dsbatch.reports.script import print_script_verdict, script_verdict_as_dict

    verdict = check_script(read_script(name, environment), layout)
    if not is_quiet:
        print_script_verdict(verdict)
    return script_verdict_as_dict(verdict)


def _check_config(
    name: str, layout: Layout, flags: TrainerFlags | None, *, deep: bool, is_quiet: bool
) -> dict[str, Any]:
    document = read_document(name)
    if linked := accelerate.linked_file(document):
        layout = replace(layout, gpus=layout.gpus or accelerate.processes(document))
        document = read_document(linked)
    verdict = checking.check(document, layout, flags)
    if deep:
        from dsbatch.integrations.deepspeed.config_check import checked_by_deepspeed

        verdict = checked_by_deepspeed(verdict)
    if not is_quiet:
        print_verdict(verdict)
    return verdict_as_dict(verdict)
