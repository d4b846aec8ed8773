"""The valid layouts of a Megatron job, with estimates of their memory and pipeline bubble."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

from dsbatch.batch import Sizes, divisors
from dsbatch.cost_model.grid import Lists
from dsbatch.fit.megatron.transformer_memory import Transformer, bubble_fraction
from dsbatch.job_files.findings import GPUS
from dsbatch.job_files.megatron.arguments import HEADS, LAYERS, PP, TP, Arguments
from dsbatch.job_files.megatron.rules import layout_errors
from dsbatch.job_files.megatron.script_file import batch_flags
from dsbatch.records.candidates import Candidate
from dsbatch.records.pareto import front_of

_GPUS_ON_A_NODE = 8
_LARGEST_MICRO_BATCH = 64


def layouts(
    arguments: Arguments,
    lists: Lists,
    context_sizes: Sequence[int],
    budget_bytes: int | None,
    zero_stage: int,
) -> list[Candidate]:
    """Each valid layout, at each of the global batches in `lists`."""
    gpus, most_tp = arguments.number(GPUS), max_tensor_parallel(arguments)
    splits = [
        {TP: tp, PP: pp} | ({arguments.cp_flag: cp} if cp != arguments.cp else {})
        for cp in context_sizes
        if not gpus % cp
        for tp in divisors(math.gcd(gpus // cp, arguments.needed(HEADS)))
        for pp in divisors(gpus // cp // tp)
        if tp <= most_tp
        and pp <= arguments.needed(LAYERS)
        and pp in (lists.stages or [pp])
        and (pp == 1 or zero_stage < 2)
    ]
    found = [
        candidate
        for split, total in product(splits, lists.global_batches)
        for candidate in _at(arguments.changed(split), total, lists.micro_batches, zero_stage)
    ]
    budgets = [budget_bytes] * arguments.number(GPUS) if budget_bytes else None
    return mark_front([replace(candidate, budget_bytes=budgets) for candidate in found])


def max_tensor_parallel(arguments: Arguments) -> int:
    """The largest tensor-parallel size to try: one node's GPUs, or the script's own size if larger."""
    return max(_GPUS_ON_A_NODE, arguments.number(TP, 1))


def mark_front(candidates: Sequence[Candidate]) -> list[Candidate]:
    """The candidates, with `pareto` set on the Pareto front of memory and pipeline bubble."""
    costs = [(each.idle_share or 0, each.highest_peak_bytes) for each in candidates]
    front = front_of(costs)
    return [replace(each, pareto=cost in front) for each, cost in zip(candidates, costs, strict=True)]


def by_preference(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Sorted by the fewest GPUs in a replica, as splitting one costs communication, then by least context
    parallelism, and then by largest micro-batch."""
    return sorted(
        candidates,
        key=lambda each: (
            each.stages * (each.tensor_parallel or 1) * (each.context_parallel or 1),
            each.context_parallel or 1,
            -each.micro_batch,
            each.idle_share,
            each.highest_peak_bytes,
        ),
    )


def recommended(candidates: Sequence[Candidate]) -> Candidate | None:
    fitting = (each for each in by_preference(candidates) if each.is_within_budget and not each.excluded)
    return next(fitting, None)


def sizes_in(candidate: Candidate) -> Sizes:
    assert candidate.accumulation and candidate.data_parallel
    return Sizes(candidate.micro_batch, candidate.accumulation, candidate.data_parallel)


def split_of(candidate: Candidate, arguments: Arguments) -> dict[str, int]:
    """The candidate's parallel sizes as flags. A context-parallel size of 1 is not added as a new flag."""
    flags, cp = {TP: candidate.tensor_parallel or 1, PP: candidate.stages}, candidate.context_parallel or 1
    return flags | ({arguments.cp_flag: cp} if cp > 1 or arguments.cp_flag in arguments.values else {})


def flags_of(candidate: Candidate, arguments: Arguments) -> dict[str, int]:
    return split_of(candidate, arguments) | batch_flags(arguments, sizes_in(candidate))


def _at(
    arguments: Arguments, total: int, micro_batches: Sequence[int], zero_stage: int
) -> Iterator[Candidate]:
    gpus, pp = arguments.number(GPUS), arguments.pp
    ranks = gpus // (arguments.tp * pp * arguments.cp)
    for size in divisors(total // ranks) if ranks and not total % ranks else ():
        sizes = Sizes(size, total // ranks // size, ranks)
        trial = arguments.changed(batch_flags(arguments, sizes))
        if (size in micro_batches if micro_batches else size <= _LARGEST_MICRO_BATCH) and not layout_errors(
            trial
        ):
            memory = list(Transformer(trial, sizes.accumulation, zero_stage).stages())
            yield Candidate(
                stages=pp,
                micro_batch=size,
                global_batch=total,
                data_parallel=ranks,
                accumulation=sizes.accumulation,
                tensor_parallel=arguments.tp,
                context_parallel=arguments.cp,
                peak_bytes=[peak for stage in memory for peak in [stage.total] * (gpus // pp)],
                parts_bytes=vars(max(memory, key=lambda stage: stage.total)),
                idle_share=bubble_fraction(pp, sizes.accumulation, trial.virtual_stages),
            )
