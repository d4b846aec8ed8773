"""slime, which trains with Megatron on the actor's GPUs, and generates with SGLang."""

import re
from collections.abc import Iterator, Sequence
from typing import ClassVar

from dsbatch.job_files.findings import GPUS, Finding, error
from dsbatch.job_files.megatron.arguments import CP, GLOBAL, MICRO, MICRO_BATCH_GROUP, SEQUENCE, Arguments
from dsbatch.job_files.megatron.forks.base import Fork, Rule, Values
from dsbatch.job_files.megatron.rules.batches import global_batch_of, sizes_of
from dsbatch.job_files.megatron.rules.pipeline import end_stages_need_a_pipeline
from dsbatch.job_files.megatron.rules.proposals import dropping, multiples, to_divisors
from dsbatch.job_files.offers import setting
from dsbatch.job_files.scripts.launcher import Way, on_nodes, program_index
from dsbatch.job_files.scripts.script import mentions
from dsbatch.job_files.shell import slurm
from dsbatch.job_files.shell.state import Call
from dsbatch.job_files.shell.text import GAP, Text
from dsbatch.units import counted

_PROMPTS, _SAMPLES, _STEPS = "rollout-batch-size", "n-samples-per-prompt", "num-steps-per-rollout"
_DYNAMIC, _TOKENS = "use-dynamic-batch-size", "max-tokens-per-gpu"
_ENGINE, _ROLLOUT_GPUS = "rollout-num-gpus-per-engine", "rollout-num-gpus"
_WITHOUT_PLAIN_ENGINES = (
    *("debug-train-only", "load-debug-rollout-data", "sglang-config"),
    *("rollout-external", "rollout-external-engine-addrs"),
)
_REFUSED = {
    "megatron-config-path": "whose YAML can change the sizes of the actor and the critic",
    "debug-rollout-only": "which trains nothing",
}
_DEFAULT_NODE_GPUS, _DEFAULT_SEQUENCE = "8", 4096


def _rollout_samples(arguments: Arguments) -> int:
    return arguments.needed(_PROMPTS) * arguments.number(_SAMPLES, 1)


def _rollout(arguments: Arguments) -> Iterator[Finding]:
    samples, steps = _rollout_samples(arguments), arguments.number(_STEPS)
    source = f"A rollout has {counted(samples, 'sample')} (--{_PROMPTS} × --{_SAMPLES})"
    if steps > samples:
        cause = f"{source}, which is too few for --{_STEPS} {steps}."
        yield error(_STEPS, cause, to_divisors(_STEPS, steps, samples), fix="Use fewer steps.")
        return
    total = global_batch_of(arguments) or sizes_of(arguments).global_batch
    if steps and total != samples // steps:
        cause = f"{source}, so --{_STEPS} {steps} gives a global batch of {samples // steps}, not {total}."
        offers = setting(_STEPS, samples // total or 1), setting(GLOBAL, samples // steps), dropping(_STEPS)
        yield error(GLOBAL, cause, *offers, fix="Make them agree.")
    elif total > samples and not arguments.has("rollout-function-path"):
        cause = f"{source}, which is less than the global batch, {total}."
        prompts = setting(_PROMPTS, -(-total // arguments.number(_SAMPLES, 1)))
        yield error(GLOBAL, cause, prompts, setting(GLOBAL, samples), fix="Use more prompts.")
    elif total < samples and samples % total:
        cause = f"{source}, and steps of {total} leave {samples % total} of them unused."
        yield Finding("warning", (GLOBAL,), cause, "Choose a global batch that divides them.")


def _oversampling(arguments: Arguments) -> Iterator[Finding]:
    flag, prompts = "over-sampling-batch-size", arguments.needed(_PROMPTS)
    if (size := arguments.needed(flag)) < prompts:
        cause = f"--{flag} {size} is less than --{_PROMPTS} {prompts}."
        yield error(flag, cause, setting(flag, prompts), fix="Raise it.")


def _micro_batches(arguments: Arguments) -> Iterator[Finding]:
    if arguments.has(_DYNAMIC):
        if not arguments.has(_TOKENS):
            yield error(_DYNAMIC, f"--{_DYNAMIC} has no token budget.", fix=f"Add --{_TOKENS}.")
        cause = f"With --{_DYNAMIC}, --{_TOKENS} decides the size and the number of the micro-batches."
        yield Finding("note", (_DYNAMIC,), cause, f"The global batch must still be a multiple of --{MICRO}.")
    elif arguments.virtual_stages > 1:
        sizes, group = sizes_of(arguments), arguments.number(MICRO_BATCH_GROUP, arguments.pp)
        if arguments.pp <= sizes.accumulation % group < sizes.accumulation:  # Megatron itself allows this.
            cause = f"slime needs whole groups of {group} micro-batches, and a step has {sizes.accumulation}."
            totals = multiples(sizes.micro_batch * sizes.data_parallel * group, sizes.global_batch)
            offers = dropping(MICRO_BATCH_GROUP), setting(GLOBAL, *totals)
            yield error(GLOBAL, cause, *offers, fix="Change the group size.")


def _default_sequence(arguments: Arguments) -> Iterator[Finding]:
    """slime's batches do not have this length, but Megatron checks it all the same."""
    if not arguments.has(SEQUENCE) and _DEFAULT_SEQUENCE % (unit := 2 * arguments.cp):
        cause = (
            f"With --{CP}, --{SEQUENCE} must be a multiple of {unit}. It is {_DEFAULT_SEQUENCE} by default."
        )
        yield error(CP, cause, setting(SEQUENCE, *multiples(unit, _DEFAULT_SEQUENCE)), fix="Give one.")


def _engines(arguments: Arguments) -> Iterator[Finding]:
    if any(map(arguments.has, _WITHOUT_PLAIN_ENGINES)):
        return
    is_shared = arguments.has("colocate") and not arguments.has(_ROLLOUT_GPUS)
    gpus, size = arguments.needed(GPUS if is_shared else _ROLLOUT_GPUS), arguments.number(_ENGINE, 1)
    if size > gpus:
        cause = f"One rollout engine takes {size} GPUs, but the rollout has {gpus}."
        offers = setting(_ENGINE, gpus), setting(GPUS if is_shared else _ROLLOUT_GPUS, size)
        yield error(_ENGINE, cause, *offers, fix="Use smaller engines, or more GPUs.")
        return
    for flag in ("sglang-dp-size", "sglang-ep-size", "sglang-pp-size"):
        splits_engine = flag != "sglang-dp-size" or arguments.has("sglang-enable-dp-attention")
        if splits_engine and size % (part := arguments.number(flag, 1)):
            cause = f"--{flag} {part} does not divide the GPUs of a rollout engine, {size}."
            yield error(flag, cause, to_divisors(flag, part, size), fix="Change one.")


def _custom_config(arguments: Arguments) -> Iterator[Finding]:
    if (flag := "custom-config-path") in arguments.values:
        cause = f"The YAML of --{flag} can override any flag, and dsbatch does not read it."
        yield Finding("warning", (flag,), cause, "The check assumes that it sets no size.")


class Slime(Fork):
    name = "slime"
    defaults: ClassVar[Values] = {MICRO: ("1",), "use-distributed-optimizer": ()}
    pads_sequences = True
    rules: ClassVar[Sequence[Rule]] = (
        *(_rollout, _oversampling, _micro_batches, _default_sequence, _engines, _custom_config),
        end_stages_need_a_pipeline,
    )
    resize_warning = (
        "The GPU count is the actor's. The Ray cluster and any --rollout-num-gpus are as they were, "
        "so check that the cluster still has the GPUs for both."
    )

    def start(self, call: Call) -> int | None:
        is_slime = mentions(call, rf"--(actor-num-(nodes|gpus-per-node)|{_PROMPTS})\b")
        return program_index(call.words) if is_slime else None

    def refusal(self, call: Call, values: Values) -> str | None:
        if values.get("train-backend", ("megatron",)) != ("megatron",):
            return "may run slime on a backend other than Megatron, whose rules dsbatch does not know."
        causes = (f"gives slime --{flag}, {why}." for flag, why in _REFUSED.items() if flag in values)
        return next((f"{cause} Check a copy without that flag." for cause in causes), None)

    def ways(self, call: Call) -> Sequence[Way]:
        nodes, per_node = (
            slurm.option(call.words, f"--actor-num-{each}") for each in ("nodes", "gpus-per-node")
        )
        return [on_nodes(nodes, per_node or Text.of(_DEFAULT_NODE_GPUS, call.mark._replace(start=-1)))]

    def variable(self, call: Call, name: str) -> str | None:
        """Ray gives its workers the variables of the job's runtime environment."""
        text = slurm.option(call.words, "--runtime-env-json")
        if text and (match := re.search(rf'"{name}"\s*:\s*"([^"]*)"', text.chars)):
            return match[1]
        return super().variable(call, name) or (GAP if text and not text.is_known else None)

    def derived_global_batch(self, arguments: Arguments) -> int:
        steps = arguments.number(_STEPS)
        return steps and _rollout_samples(arguments) // steps

    def packs_by_tokens(self, arguments: Arguments) -> bool:
        return arguments.has(_DYNAMIC)
