"""The constraints of Megatron-LM and Megatron-DeepSpeed on sizes. A rule with an unknown input is skipped."""

from collections.abc import Callable, Iterator
from contextlib import suppress

from dsbatch.batch import SizeError, Sizes, data_parallel, divisors, solve
from dsbatch.jobs.findings import GPUS, Finding
from dsbatch.jobs.megatron.arguments import (
    END_LAYERS,
    GLOBAL,
    HEADS,
    LAYERS,
    LAYERS_PER_VIRTUAL,
    LAYOUT,
    MICRO,
    PP,
    RAMP,
    SCHEDULE,
    SEQUENCE,
    TP,
    VIRTUAL_STAGES,
    Arguments,
)
from dsbatch.jobs.values import UnknownError, size_of
from dsbatch.units import counted

Rule = Callable[[Arguments], Iterator[Finding]]


def applied(rules: tuple[Rule, ...], arguments: Arguments) -> list[Finding]:
    findings: list[Finding] = []
    for rule in rules:
        with suppress(UnknownError, SizeError):  # `_world_size` and `_batch` report a SizeError.
            findings.extend(rule(arguments))
    return findings


def layout_errors(arguments: Arguments) -> list[Finding]:
    """The errors that keep these sizes from running on these GPUs."""
    return [finding for finding in applied(LAYOUT_RULES, arguments) if finding.level == "error"]


def sizes_of(arguments: Arguments) -> Sizes:
    """The batch sizes that Megatron would run with. Raises `UnknownError` or `SizeError`."""
    micro_batch, total = arguments.needed(MICRO), arguments.number(GLOBAL)
    if not total and SCHEDULE in arguments.values:
        raise UnknownError(GLOBAL)
    unit = micro_batch * data_parallel(**arguments.parallel)
    if arguments.values.get("decrease-batch-size-if-needed") is not None and total > unit:
        total -= total % unit
    return solve(**arguments.parallel, micro_batch=micro_batch, global_batch=total or None)


def error(flag: str, cause: str, fix: str) -> Finding:
    return Finding("error", (flag,), cause, fix)


def _dividing(flag: str, part: int, whole: int, what: str) -> Iterator[Finding]:
    if whole % part:
        choices = divisors(whole)
        near = [*(size for size in choices if size < part)][-1:] + [
            *(size for size in choices if size > part)
        ][:1]
        yield error(
            flag, f"--{flag} {part} does not divide {what}, {whole}.", f"Use {' or '.join(map(str, near))}."
        )


def _world_size(arguments: Arguments) -> Iterator[Finding]:
    for flag, size in ((TP, arguments.tp), (PP, arguments.pp)):
        if size < arguments.number(flag, 1):
            cause = (
                f"Megatron-DeepSpeed will silently lower --{flag} from {arguments.number(flag)} to {size}."
            )
            yield Finding("warning", (flag,), cause, f"Write {size}, or use more GPUs.")
    try:
        data_parallel(**arguments.parallel)
    except SizeError as failure:
        yield error(
            TP if arguments.tp > 1 else PP if arguments.pp > 1 else arguments.cp_flag,
            failure.cause,
            failure.fix,
        )


def _batch(arguments: Arguments) -> Iterator[Finding]:
    micro_batch, total = arguments.needed(MICRO), arguments.needed(GLOBAL)
    if arguments.values.get(GPUS) is None and "decrease-batch-size-if-needed" not in arguments.values:
        yield from _dividing(MICRO, micro_batch, total, "the global batch")
    data_parallel(**arguments.parallel)
    try:
        if (used := sizes_of(arguments).global_batch) != total:
            cause = f"--decrease-batch-size-if-needed lowers the global batch from {total} to {used}."
            yield Finding("warning", (GLOBAL,), cause, f"Write {used}, which evaluation needs too.")
    except SizeError as failure:
        yield Finding("error", (GLOBAL,), failure.cause, failure.fix, failure.nearest)


def _other_batches(arguments: Arguments) -> Iterator[Finding]:
    """Check the global batches of a ramp-up, a schedule and evaluation, which would fail only in mid-run."""
    ranks, micro_batch = data_parallel(**arguments.parallel), arguments.needed(MICRO)
    totals = {}
    if arguments.is_deepspeed:
        start, step, *_ = [size_of(word) or 0 for word in (*(arguments.values.get(RAMP) or ()), "", "")]
        totals[RAMP] = micro_batch, [start, start + step] if start and step else []
    else:
        entries = " ".join(arguments.values.get(SCHEDULE) or ()).replace(",", " ").split()
        totals[SCHEDULE] = (
            micro_batch,
            [size_of(entry.strip("'\"").rpartition(":")[2]) or 0 for entry in entries],
        )
        flag = next((each for each in (f"eval-{GLOBAL}", f"eval-{MICRO}") if each in arguments.values), None)
        if flag and "task" not in arguments.values:  # A task's flag of that name is its own.
            total = arguments.number(f"eval-{GLOBAL}") or sizes_of(arguments).global_batch
            totals[flag] = arguments.number(f"eval-{MICRO}", micro_batch), [total]
    for flag, (size, listed) in totals.items():
        for total in [total for total in listed if total % (size * ranks)][:1]:
            unit = f"micro-batch {size} × {counted(ranks, 'data-parallel rank')}"
            cause = f"--{flag} gives a global batch of {total}, which is not a multiple of {unit}."
            yield error(flag, cause, f"Use multiples of {size * ranks}.")


def _ramp(arguments: Arguments) -> Iterator[Finding]:
    start, step, *_ = [size_of(word) or 0 for word in (*(arguments.words(RAMP) or ()), "", "")]
    if arguments.is_deepspeed and start and step:
        total = arguments.needed(GLOBAL)
        if total <= start or (total - start) % step:
            cause = f"A ramp-up from {start} in steps of {step} does not end at the global batch, {total}."
            yield error(RAMP, cause, "Change its start or its step.")


def _heads(arguments: Arguments) -> Iterator[Finding]:
    heads, tp = arguments.needed(HEADS), arguments.tp
    yield from _dividing(TP, tp, heads, "the attention heads")
    if arguments.is_deepspeed:
        yield from _dividing(arguments.cp_flag, arguments.cp, heads, "the attention heads")
    groups = arguments.query_groups
    if not heads % tp and groups % tp and (arguments.is_deepspeed or tp % groups):
        yield from _dividing(TP, tp, groups, "the query groups")


def _ffn_size(arguments: Arguments) -> Iterator[Finding]:
    yield from _dividing(TP, arguments.tp, arguments.needed("ffn-hidden-size"), "--ffn-hidden-size")


def _stages(arguments: Arguments) -> Iterator[Finding]:
    pp = arguments.pp
    if arguments.is_deepspeed:
        if arguments.has("no-pipeline-parallel") and pp > 1:
            yield error(PP, f"--no-pipeline-parallel rules out {pp} stages.", "Drop it, or use one stage.")
        elif not arguments.has_deepspeeds_pipeline and pp > (
            own := arguments.has("standalone-embedding-stage")
        ):
            yield from _dividing(PP, pp - own, arguments.needed(LAYERS), "the layers")
    elif arguments.has(LAYOUT) or arguments.segments > 1:
        yield from _dividing(PP, pp, arguments.segments, "the stages in the layout or pattern")
    elif any(map(arguments.has, END_LAYERS)):
        yield from _uneven_stages(arguments)
    elif not arguments.segments:
        layers = arguments.layers_to_partition
        what = "the layers" if layers == arguments.number(LAYERS) else "the layers with the embedding or loss"
        yield from _dividing(PP, pp, layers, what)
        for flag in (LAYERS_PER_VIRTUAL, VIRTUAL_STAGES) if not layers % pp else ():
            yield from _dividing(flag, arguments.number(flag, 1), layers // pp, "a stage's layers")


def _uneven_stages(arguments: Arguments) -> Iterator[Finding]:
    ends = [size for size in map(arguments.number, END_LAYERS) if size]
    layers, stages = arguments.needed(LAYERS) - sum(ends), arguments.pp - len(ends)
    if layers < 0 or stages < 0 or bool(layers) != bool(stages) or (stages and layers % stages):
        cause = (
            f"The first and last stages leave {counted(layers, 'layer')} "
            f"for {counted(stages, 'other stage')}."
        )
        yield error(PP, cause, "Change their layer counts so that the remaining layers divide evenly.")
        return
    for size in [*ends, layers // stages] if stages else ends:
        yield from _dividing(VIRTUAL_STAGES, arguments.number(VIRTUAL_STAGES, 1), size, "a stage's layers")


def _interleaving(arguments: Arguments) -> Iterator[Finding]:
    flag = next(
        (each for each in (LAYERS_PER_VIRTUAL, VIRTUAL_STAGES, LAYOUT) if each in arguments.values), PP
    )
    if arguments.is_deepspeed:
        if not arguments.has(LAYERS_PER_VIRTUAL):
            return
        yield from _dividing(flag, arguments.number(flag), arguments.needed(LAYERS), "the layers")
    elif arguments.virtual_stages == 1:
        return
    pp = arguments.pp
    min_stages = 3 if arguments.is_deepspeed or arguments.has("no-overlap-p2p-communication") else 2
    if pp < min_stages:
        yield error(
            flag, f"Virtual stages need a pipeline of {min_stages} stages or more.", f"Drop --{flag}."
        )
    elif not arguments.has_deepspeeds_pipeline:
        count, group = (
            sizes_of(arguments).accumulation,
            arguments.number("microbatch-group-size-per-virtual-pipeline-stage", pp),
        )
        if not pp <= group <= count or 0 < count % group < pp:
            cause = (
                f"With virtual stages on {pp} ranks, "
                f"{counted(count, 'micro-batch')} per step cannot be scheduled in groups of {group}."
            )
            yield error(GLOBAL, cause, f"Choose sizes that give a multiple of {max(group, pp)}.")


def _sequence(arguments: Arguments) -> Iterator[Finding]:
    length, cp = arguments.needed(SEQUENCE), arguments.cp
    if arguments.is_deepspeed and cp > 1 and arguments.tp * arguments.pp > 1:
        cause = "DeepSpeed's sequence parallelism cannot be combined with tensor or pipeline parallelism."
        yield error(arguments.cp_flag, cause, "Use one kind.")
    if length % (unit := cp if arguments.is_deepspeed or cp == 1 else 2 * cp):
        cause = (
            f"--{arguments.cp_flag} {cp} splits the sequence into {unit} parts, but its length is {length}."
        )
        yield error(SEQUENCE, cause, f"Use a multiple of {unit}.")
    elif (
        arguments.has("sequence-parallel")
        and not arguments.has("decoder-seq-length")
        and length % (unit := arguments.tp * cp)
    ):
        cause = f"--sequence-parallel splits the sequence into {unit} parts, but its length is {length}."
        yield error(SEQUENCE, cause, f"Use a multiple of {unit}.")


def _positions(arguments: Arguments) -> Iterator[Finding]:
    length, max_positions = (
        arguments.needed(SEQUENCE, "encoder-seq-length"),
        arguments.needed("max-position-embeddings"),
    )
    if length > max_positions:
        yield error(
            SEQUENCE,
            f"The sequence length, {length}, exceeds --max-position-embeddings, {max_positions}.",
            "Raise --max-position-embeddings.",
        )


def _experts(arguments: Arguments) -> Iterator[Finding]:
    flag, ep = arguments.ep_flag, arguments.number(arguments.ep_flag, 1)
    experts = arguments.number("num-experts")
    if arguments.is_deepspeed:
        if experts > 1:
            yield from _dividing(flag, ep, experts, "the experts")
        return
    if ep > 1 and not experts and not arguments.has("use-checkpoint-args"):
        yield error(
            flag, f"--{flag} {ep} is set, but the model has no experts.", "Add --num-experts, or drop it."
        )
    yield from _dividing(flag, ep, experts, "the experts")
    if experts and arguments.tp > 1 and not arguments.has("sequence-parallel"):
        yield error(TP, "Experts train under tensor parallelism only with --sequence-parallel.", "Add it.")
    tp, pp, gpus = (
        arguments.number("expert-tensor-parallel-size", arguments.tp),
        arguments.pp,
        arguments.number(GPUS),
    )
    if gpus % (replica_gpus := tp * ep * pp) and not gpus % (arguments.tp * pp * arguments.cp):
        factors = f"expert-parallel {ep} × expert tensor-parallel {tp} × pipeline-parallel {pp}"
        cause = (
            f"One replica of the experts takes {replica_gpus} GPUs ({factors}), "
            f"which does not divide the world size, {gpus}."
        )
        yield error(flag, cause, f"Use a multiple of {replica_gpus} GPUs, or change the parallel sizes.")


def _overlap(arguments: Arguments) -> Iterator[Finding]:
    if arguments.has("tp-comm-overlap") and not (arguments.tp > 1 and arguments.has("sequence-parallel")):
        cause = "--tp-comm-overlap needs tensor parallelism with --sequence-parallel."
        yield error("tp-comm-overlap", cause, "Use both, or drop it.")
    if arguments.has("distribute-saved-activations") and arguments.tp == 1:
        yield error(TP, "--distribute-saved-activations needs tensor parallelism.", "Drop it.")


LAYOUT_RULES: tuple[Rule, ...] = (
    *(_world_size, _batch, _other_batches, _ramp, _heads, _ffn_size, _stages, _interleaving),
    *(_sequence, _positions, _experts, _overlap),
)
