"""`dsbatch check`."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from dsbatch.cli import fit, options
from dsbatch.errors import UnreadableError
from dsbatch.jobs.cluster import total_gpus
from dsbatch.jobs.document import Document
from dsbatch.jobs.kinds.checking import check_job
from dsbatch.jobs.kinds.config import check_config
from dsbatch.jobs.kinds.job import ToolJob
from dsbatch.jobs.kinds.recognition import open_job
from dsbatch.jobs.layout import Layout
from dsbatch.jobs.trainer import TrainerFlags
from dsbatch.reports.tool_job import job_verdict_as_dict, print_job_verdict
from dsbatch.reports.verdict import finding_as_dict, print_finding, print_verdict, verdict_as_dict
from dsbatch.terminal import one_line_of, say

if TYPE_CHECKING:
    from dsbatch.jobs.megatron.script import Script
    from dsbatch.planning.fit.choices import Fit


def check(
    files: Annotated[
        list[str],
        Argument(
            metavar="FILE...", help="DeepSpeed or accelerate configs, launch scripts, or a tool's YAML."
        ),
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
    num_generations: Annotated[
        int | None,
        options.size_option(
            "--num_generations", "--num-generations", text="The group size that you pass to TRL's GRPO."
        ),
    ] = None,
    env: options.Environment = None,
    deep: Annotated[
        bool, Option("--deep", help="Also validate with the installed DeepSpeed, which takes a few seconds.")
    ] = False,
    as_json: options.AsJson = False,
    memory: fit.Memory = "",
    model: fit.Model = "",
    seq_length: fit.SeqLength = None,
    lora_rank: fit.LoraRank = None,
    checkpointing: fit.Checkpointing = None,
    attention: fit.AttentionChoice = None,
    padded: fit.Padded = None,
    trusts_code: fit.TrustsCode = False,
) -> None:
    """Check that each job would start with its sizes, or give the cause and the nearest valid sizes."""
    layout = Layout(total_gpus(gpus, nodes, gpus_per_node, hostfile), pp, tp, cp)
    flags = TrainerFlags.given(trainer_micro_batch, trainer_accumulation)
    trainer_keys = {
        "micro_batch": trainer_micro_batch,
        "accumulation": trainer_accumulation,
        "num_generations": num_generations,
    }
    given = fit.given_workload(model, seq_length, lora_rank, checkpointing, attention, padded, trusts_code)
    budget = fit.budget_of(memory, is_needed=bool(given))
    results: list[dict[str, Any]] = []
    exit_code, environment = 0, options.pairs("--env", env)
    for name in files:
        try:
            job = open_job(name, environment)
            if isinstance(job, Document):
                result = _check_config(job, layout, flags, num_generations, deep=deep, is_quiet=as_json)
            elif isinstance(job, ToolJob):
                result = _check_job(job := job.with_flags(trainer_keys), layout, is_quiet=as_json)
            elif budget:
                raise fit.megatron_error(name)
            else:
                result = _check_script(job, layout, is_quiet=as_json)
            if budget and result["ok"] and isinstance(job, Document | ToolJob):
                _add_memory(result, fit.own_estimate(job, layout, given, flags, budget), is_quiet=as_json)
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


def _add_memory(result: dict[str, Any], estimate: "Fit", *, is_quiet: bool) -> None:
    """A job that does not fit gets a warning and no error, as that is an estimate."""
    from dsbatch.planning.fit.verdict import findings_of

    for finding in findings_of(estimate):
        result["findings"].append(finding_as_dict(finding, 1))
        if not is_quiet:
            print_finding(estimate.summary.job, 1, finding)
    result["memory"] = estimate.in_brief()


def _check_job(job: ToolJob, layout: Layout, *, is_quiet: bool) -> dict[str, Any]:
    verdict = check_job(job, layout)
    if not is_quiet:
        print_job_verdict(verdict)
    return job_verdict_as_dict(verdict)


def _check_script(script: "Script", layout: Layout, *, is_quiet: bool) -> dict[str, Any]:
    from dsbatch.jobs.megatron.checking import check_script
    from dsbatch.reports.script import print_script_verdict, script_verdict_as_dict

    verdict = check_script(script, layout)
    if not is_quiet:
        print_script_verdict(verdict)
    return script_verdict_as_dict(verdict)


def _check_config(
    document: Document,
    layout: Layout,
    flags: TrainerFlags | None,
    num_generations: int | None,
    *,
    deep: bool,
    is_quiet: bool,
) -> dict[str, Any]:
    verdict, others = check_config(document, layout, flags, num_generations)
    if deep:
        from dsbatch.integrations.deepspeed.config_check import checked_by_deepspeed

        verdict = checked_by_deepspeed(verdict)
    if not is_quiet:
        print_verdict(verdict, others)
    return verdict_as_dict(verdict, others)
