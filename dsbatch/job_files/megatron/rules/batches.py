"""Rules on the batch sizes."""

from collections.abc import Iterator
from dataclasses import replace

from dsbatch.batch import SizeError, Sizes, data_parallel, solve
from dsbatch.job_files.findings import GPUS, Finding, Offer, error
from dsbatch.job_files.megatron.arguments import GLOBAL, MICRO, RAMP, SCHEDULE, Arguments
from dsbatch.job_files.megatron.rules.proposals import (
    dividing,
    dropping,
    multiples,
    near_divisors,
    to_divisors,
)
from dsbatch.job_files.offers import setting
from dsbatch.job_files.syntax.values import UnknownError, size_of
from dsbatch.units import counted

_ROUNDS_DOWN = "decrease-batch-size-if-needed"
_RL_FACTORS = ("grpo-prompts-per-step", "grpo-group-size", "grpo-iterations")


def global_batch_of(arguments: Arguments) -> int:
    """The global batch that the flags ask for, or 0 if they leave it to the world size."""
    return arguments.number(GLOBAL) or arguments.fork.derived_global_batch(arguments)


def sizes_of(arguments: Arguments) -> Sizes:
    """The batch sizes that Megatron would run with. Raises `UnknownError` or `SizeError`."""
    micro_batch, total = arguments.needed(MICRO), global_batch_of(arguments)
    if not total and SCHEDULE in arguments.values:
        raise UnknownError(GLOBAL)
    unit = micro_batch * data_parallel(**arguments.parallel)
    if arguments.values.get(_ROUNDS_DOWN) is not None and total > unit:
        total -= total % unit
    return solve(**arguments.parallel, micro_batch=micro_batch, global_batch=total or None)


def _batch(arguments: Arguments) -> Iterator[Finding]:
    micro_batch = arguments.needed(MICRO)
    if not (total := global_batch_of(arguments)):
        return
    if arguments.values.get(GPUS) is None and _ROUNDS_DOWN not in arguments.values:
        yield from dividing(MICRO, micro_batch, total, "the global batch")
    ranks = data_parallel(**arguments.parallel)
    try:
        if (used := sizes_of(arguments).global_batch) != total:
            cause = f"--{_ROUNDS_DOWN} lowers the global batch from {total} to {used}."
            fix = f"Write {used}, which evaluation needs too."
            yield Finding("warning", (GLOBAL,), cause, fix, offers=setting(GLOBAL, used))
    except SizeError as failure:
        replica = arguments.number(GPUS) // ranks
        counts = () if total % micro_batch else near_divisors(total // micro_batch, ranks)
        found = error(
            GLOBAL,
            failure.cause,
            tuple(_resizing(sizes, micro_batch, total) for sizes in failure.nearest),
            setting(GLOBAL, *multiples(micro_batch * ranks * arguments.pp, total)),
            setting(GPUS, *(count * replica for count in counts)),
            fix=f"Use a multiple of {micro_batch * ranks}, or change the micro-batch.",
        )
        yield replace(found, nearest=failure.nearest)


def _resizing(sizes: Sizes, micro_batch: int, total: int) -> Offer:
    changes = ((MICRO, micro_batch, sizes.micro_batch), (GLOBAL, total, sizes.global_batch))
    return tuple((flag, new) for flag, old, new in changes if new != old)


def _ramp_of(arguments: Arguments) -> tuple[int, int]:
    start, step, *_ = [size_of(word) or 0 for word in (*(arguments.values.get(RAMP) or ()), "", "")]
    return start, step


def _other_batches(arguments: Arguments) -> Iterator[Finding]:
    """Check the global batches of a ramp-up, a schedule and evaluation, which would fail only in mid-run."""
    ranks, micro_batch = data_parallel(**arguments.parallel), arguments.needed(MICRO)
    totals = {}
    if arguments.is_deepspeed:
        start, step = _ramp_of(arguments)
        totals[RAMP] = MICRO, micro_batch, [start, start + step] if start and step else []
    else:
        entries = " ".join(arguments.values.get(SCHEDULE) or ()).replace(",", " ").split()
        listed = [size_of(entry.strip("'\"").rpartition(":")[2]) or 0 for entry in entries]
        totals[SCHEDULE] = MICRO, micro_batch, listed
        flag = next((each for each in (f"eval-{GLOBAL}", f"eval-{MICRO}") if each in arguments.values), None)
        if flag and "task" not in arguments.values:  # A task's flag of that name is its own.
            total = arguments.number(f"eval-{GLOBAL}") or sizes_of(arguments).global_batch
            totals[flag] = f"eval-{MICRO}", arguments.number(f"eval-{MICRO}", micro_batch), [total]
    for flag, (micro_flag, size, listed) in totals.items():
        for total in [total for total in listed if total % (size * ranks)][:1]:
            unit = f"micro-batch {size} × {counted(ranks, 'data-parallel rank')}"
            cause = f"--{flag} gives a global batch of {total}, which is not a multiple of {unit}."
            offers = () if total % ranks else to_divisors(micro_flag, size, total // ranks)
            if micro_flag != MICRO:
                offers += setting(f"eval-{GLOBAL}", *multiples(size * ranks, total))
            yield error(flag, cause, offers, fix=f"Use multiples of {size * ranks}.")


def _ramp(arguments: Arguments) -> Iterator[Finding]:
    start, step = _ramp_of(arguments)
    if arguments.is_deepspeed and start and step:
        total = arguments.needed(GLOBAL)
        if total <= start or (total - start) % step:
            cause = f"A ramp-up from {start} in steps of {step} does not end at the global batch, {total}."
            ends = (start + size for size in multiples(step, max(0, total - start)))
            yield error(
                RAMP, cause, setting(GLOBAL, *ends), dropping(RAMP), fix="Change its start or its step."
            )


def _reinforcement_learning(arguments: Arguments) -> Iterator[Finding]:
    if not arguments.has("perform-rl-step"):
        return
    if arguments.has("rl-use-sequence-packing") and arguments.needed(MICRO) > 1:
        cause = "--rl-use-sequence-packing needs a micro-batch of 1."
        yield error(MICRO, cause, setting(MICRO, 1), fix="Use 1, or drop it.")
    prompts, group, iterations = map(arguments.needed, _RL_FACTORS)
    what = f"the samples of one rollout ({' × '.join(f'--{flag}' for flag in _RL_FACTORS)})"
    yield from dividing(GLOBAL, sizes_of(arguments).global_batch, prompts * group * iterations, what)


LAYOUT_RULES = (_batch, _other_batches, _ramp, _reinforcement_learning)
