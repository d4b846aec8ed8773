"""Errors that changing the sizes would not fix, and advice on settings that waste time or memory."""

from collections.abc import Iterator

from dsbatch.job_files.deepspeed.batch_rules import bubble_findings
from dsbatch.job_files.findings import GPUS, Finding, Level, error
from dsbatch.job_files.megatron.arguments import (
    COUNTED_ENDS,
    END_LAYERS,
    EXPERTS,
    GLOBAL,
    LAYERS_PER_VIRTUAL,
    LAYOUT,
    MICRO,
    NUMBERS,
    RAMP,
    SCHEDULE,
    SEQUENCE_PARALLEL,
    TP,
    VIRTUAL_STAGES,
    Arguments,
)
from dsbatch.job_files.megatron.forks.base import MEGATRON
from dsbatch.job_files.megatron.rules import sizes_of
from dsbatch.job_files.megatron.rules.proposals import dropping
from dsbatch.job_files.offers import setting
from dsbatch.job_files.sizes import MICRO_KEY
from dsbatch.job_files.syntax.values import size_of

_RENAMED = {"batch-size": MICRO, "model-parallel-size": TP}
_EXCLUSIVE = (
    (SCHEDULE, GLOBAL),
    ("fp16", "bf16"),
    *((LAYERS_PER_VIRTUAL, other) for other in (VIRTUAL_STAGES, LAYOUT, *END_LAYERS)),
    (VIRTUAL_STAGES, LAYOUT),
    *((end, other) for end in END_LAYERS for other in COUNTED_ENDS),
    *((LAYOUT, other) for other in (*END_LAYERS, *COUNTED_ENDS)),
)


def _flag_usage(arguments: Arguments) -> Iterator[Finding]:
    given = {flag: words for flag, words in arguments.values.items() if words is not None}
    for flag in NUMBERS:
        if flag in given and flag != GPUS and not size_of(word := arguments.word(flag)):
            if (flag, word) == (EXPERTS, "0") and not arguments.is_deepspeed:
                continue
            state = f'is "{word[:40]}"' if word else "has no value"
            is_loaded = (
                word == "-1" and "load" in given and "batch" not in flag
            )  # Common in evaluation scripts.
            fix = (
                "That works only if the checkpoint supplies the value."
                if is_loaded
                else "Give a whole number from 1 up."
            )
            yield Finding("warning" if is_loaded else "error", (flag,), f"--{flag} {state}.", fix)
    for old, new in _RENAMED.items():
        if old in given:
            yield error(old, f"Megatron refuses --{old}.", fix=f"Use --{new}.")
    for first, second in _EXCLUSIVE:
        if first in given and second in given:
            cause = f"--{first} and --{second} are mutually exclusive."
            yield error(first, cause, dropping(first), dropping(second), fix="Keep one.")
    if not arguments.is_deepspeed:
        if RAMP in given:
            yield Finding(
                "warning", (RAMP,), f"Current Megatron-LM ignores --{RAMP}.", f"Use --{SCHEDULE} instead."
            )
    elif "context-parallel-size" in given:
        cause = "Megatron-DeepSpeed has no --context-parallel-size."
        yield error("context-parallel-size", cause, fix="Use --ds-sequence-parallel-size.")


def _sequence_parallelism(arguments: Arguments) -> Iterator[Finding]:
    if arguments.fork is MEGATRON and arguments.tp > 1 and not arguments.has(SEQUENCE_PARALLEL):
        cause = (
            "--sequence-parallel is off, "
            "so every tensor-parallel rank keeps the activations of the norms and dropouts."
        )
        yield Finding("warning", (TP,), cause, "Add it.", offers=setting(SEQUENCE_PARALLEL, True))


def _data_parallelism(arguments: Arguments) -> Iterator[Finding]:
    if arguments.fork is not MEGATRON or arguments.is_deepspeed:
        return
    if arguments.has("use-megatron-fsdp") or arguments.has("use-torch-fsdp2"):
        return
    is_single_replica = (
        bool(arguments.values.get(GPUS)) and arguments.number(GPUS) == arguments.tp * arguments.pp
    )
    level: Level = "note" if is_single_replica else "warning"
    for flag, cost in (
        ("use-distributed-optimizer", "every data-parallel rank keeps all of the optimizer's state"),
        ("overlap-grad-reduce", "the gradients are reduced only after the backward pass"),
    ):
        if not arguments.has(flag):
            fix = "Add it once there is more than one data-parallel rank." if is_single_replica else "Add it."
            yield Finding(level, (flag,), f"--{flag} is off, so {cost}.", fix, offers=setting(flag, True))


def _pipeline_bubble(arguments: Arguments) -> Iterator[Finding]:
    if arguments.virtual_stages == 1 and not arguments.fork.packs_by_tokens(arguments):
        for finding in bubble_findings({}, sizes_of(arguments), arguments.pp):
            offers = setting(MICRO, *(dict(offer)[MICRO_KEY] for offer in finding.offers))
            yield Finding(finding.level, (MICRO,), finding.cause, finding.fix, offers=offers)


ADVICE_RULES = (_flag_usage, _pipeline_bubble, _sequence_parallelism, _data_parallelism)
