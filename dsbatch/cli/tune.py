"""`dsbatch tune`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from dsbatch.cli import options
from dsbatch.cli.options import size_option
from dsbatch.cli.report import show
from dsbatch.device import nvml
from dsbatch.errors import UnreadableError
from dsbatch.job_files.layout import Layout
from dsbatch.records.candidates import Candidate, read_candidates
from dsbatch.reports.tables import speed
from dsbatch.reports.tuning import TuningReport, describe
from dsbatch.terminal import say
from dsbatch.tune.command import Command
from dsbatch.tune.logs import Metric
from dsbatch.tune.study import DEFAULT_TRIALS, Study
from dsbatch.tune.targets.base import Request
from dsbatch.tune.varying import ROLES, space_of, target_of
from dsbatch.units import counted, parse_bytes


def tune(
    file: Annotated[
        str, Argument(metavar="FILE", help="A DeepSpeed or MMEngine config, or a Megatron script.")
    ],
    words: Annotated[
        list[str],
        Argument(metavar="-- COMMAND...", help="Your launch command, with {config} in place of the file."),
    ],
    output: Annotated[Path, Option("-o", "--output", metavar="DIR", help="The directory for the results.")],
    gpus: options.AnyGpus = None,
    trials: Annotated[
        int | None, size_option(text=f"The total number of trials. Default: up to {DEFAULT_TRIALS}.")
    ] = None,
    metric: Annotated[
        str,
        Option(
            help="How to read the log: deepspeed, trainer, megatron, mmengine, or a regex with one group."
        ),
    ] = "",
    maximize: Annotated[bool, Option("--maximize", help="Maximize a --metric regex.")] = False,
    minimize: Annotated[bool, Option("--minimize", help="Minimize a --metric regex.")] = False,
    vary: Annotated[
        list[str] | None,
        Option(
            metavar="KEY[=a,b,c]",
            help=f"A setting to vary: any key, or one of {', '.join(ROLES)}. Repeatable.",
        ),
    ] = None,
    micro_batches: Annotated[
        str, Option(metavar="8,16", help="Micro-batches to try. Default: all divisors of the per-rank batch.")
    ] = "",
    global_batches: Annotated[
        str, Option(metavar="128,256", help="Global batches to try besides your own.")
    ] = "",
    iterations: Annotated[int | None, size_option(text="Stop each trial after this many iterations.")] = None,
    timeout: Annotated[
        float | None, Option(min=0.1, metavar="SECONDS", help="The time limit for each trial.")
    ] = None,
    memory: Annotated[
        str,
        Option(metavar="SIZE", help="The memory budget per rank. A trial that peaks above it does not fit."),
    ] = "",
    micro_batch: Annotated[
        int | None, size_option(text="Your current micro-batch, if the file does not give it.")
    ] = None,
    accumulation: Annotated[
        int | None, size_option(text="Your current accumulation, if the file does not give it.")
    ] = None,
    global_batch: Annotated[
        int | None, size_option(text="Your current global batch, if the file does not give it.")
    ] = None,
    pp: options.Pp = None,
    tp: options.Tp = None,
    cp: options.Cp = None,
    env: options.Environment = None,
    seed: Annotated[int, Option(min=0, max=2**31, help="The random seed of the search.")] = 0,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Search for the fastest sizes by running your own command. Run it again to resume."""
    if memory and not parse_bytes(memory):
        raise UnreadableError(f"--memory {memory} is not a size. Write it like 80GiB.")
    sizes = {"micro_batch": micro_batch, "accumulation": accumulation, "global_batch": global_batch}
    command = Command(tuple(words)).with_config_placeholder(file)
    given = {name: size for name, size in sizes.items() if size}
    target = target_of(
        Request(file, Layout(gpus, pp, tp, cp), command, metric, given, options.pairs("--env", env))
    )
    reading = Metric.parse(target.metric, maximize=maximize, minimize=minimize, iterations=iterations or 0)
    lists = {
        "micro_batch": ("--micro-batches", micro_batches),
        "global_batch": ("--global-batches", global_batches),
    }
    varied = [
        f"{name}={','.join(map(str, options.numbers(*pair)))}" for name, pair in lists.items() if pair[1]
    ]
    space = space_of(target, [*(vary or ()), *varied], parse_bytes(memory) or nvml.smallest_memory_bytes())
    if not any(map(command.uses, ("config", "micro_batch"))) and target.metric not in (
        "trainer",
        "mmengine",
    ):
        raise UnreadableError(
            f"The command would not see the trials' sizes. Put {{config}} where it takes {file}."
        )

    def announce(kind: str, trial: Candidate) -> None:
        figure = trial.error or f"{speed(trial.metric or 0)} {study.unit}"
        say(f"Trial {trial.trial}{' again' * (kind == 'again')}, {describe(trial)}: {figure}", stderr=True)

    study = Study(target, space, reading, output, timeout, parse_bytes(memory), announce)
    with study.opened(overwrite=overwrite):
        for note in target.notes:
            say(note, "yellow", stderr=True)
        if study.trials:
            say(f"Resuming from the {counted(len(study.trials), 'trial')} in {output}.", stderr=True)
        study.search(trials, seed)
        study.confirm()
    summary = TuningReport.of(output, *read_candidates(output))
    if as_json:
        options.print_json(summary.as_dict())
    else:
        show(summary)
        if summary.choices:
            say(f"Launch it with: {summary.best_command()}")
    raise Exit(0 if summary.choices else 1)
