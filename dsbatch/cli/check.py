"""`dsbatch check`."""

from dataclasses import replace
from typing import Annotated, Any

from typer import Argument, Exit, Option

from dsbatch.cli import options
from dsbatch.errors import UnreadableError
from dsbatch.jobs import accelerate, checking
from dsbatch.jobs.checking import Verdict
from dsbatch.jobs.cluster import total_gpus
from dsbatch.jobs.layout import Layout
from dsbatch.jobs.reading import read_document
from dsbatch.jobs.trainer import TrainerFlags
from dsbatch.reports.verdict import print_verdict, verdict_as_dict
from dsbatch.terminal import one_line_of, say


def check(
    files: Annotated[
        list[str], Argument(metavar="FILE...", help="DeepSpeed or accelerate configs, or jobs.")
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
    deep: Annotated[bool, Option("--deep", help="Ask the installed DeepSpeed too. Takes seconds.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Say whether DeepSpeed will accept each file, why not, and the nearest sizes that work."""
    layout = Layout(total_gpus(gpus, nodes, gpus_per_node, hostfile), pp, tp, cp)
    flags = TrainerFlags.given(trainer_micro_batch, trainer_accumulation)
    if flags and not layout.gpus:
        raise UnreadableError("The Trainer's flags give a global batch only on a number of GPUs. Add --gpus.")
    results: list[dict[str, Any]] = []
    exit_code = 0
    for name in files:
        try:
            verdict = _verdict(name, layout, flags, deep=deep)
        except UnreadableError as error:
            say(one_line_of(str(error)), "red", stderr=True)
            results.append({"file": name, "ok": False, "error": str(error), "sizes": None, "findings": []})
            exit_code = error.exit_code
            continue
        exit_code = max(exit_code, int(bool(verdict.errors)))
        if as_json:
            results.append(verdict_as_dict(verdict))
        else:
            print_verdict(verdict)
    if as_json:
        options.print_json({"ok": not exit_code, "files": results})
    raise Exit(exit_code)


def _verdict(name: str, layout: Layout, flags: TrainerFlags | None, *, deep: bool) -> Verdict:
    document = read_document(name)
    if linked := accelerate.linked_file(document):
        layout = replace(layout, gpus=layout.gpus or accelerate.processes(document))
        document = read_document(linked)
    verdict = checking.check(document, layout, flags)
    if deep:
        from dsbatch.runtime.engine.opinion import with_deepspeeds_opinion

        return with_deepspeeds_opinion(verdict)
    return verdict
