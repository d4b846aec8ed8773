"""The combinations of stages, micro-batch and global batch that a sweep or a plan goes through."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from dsbatch.batch import divisors
from dsbatch.errors import DsbatchError
from dsbatch.job_files.deepspeed.checking import fewer_stages_fix
from dsbatch.job_files.layout import Layout, has_auto_stages
from dsbatch.job_files.sizes import launched_sizes, stated_sizes
from dsbatch.records.candidates import Candidate
from dsbatch.units import counted

MAX_CANDIDATES = 1000


@dataclass(frozen=True)
class Lists:
    """The values to combine. Each is empty where the user gave none."""

    micro_batches: Sequence[int] = ()
    global_batches: Sequence[int] = ()
    stages: Sequence[int] = ()


def grid(config: dict[str, Any], gpus: int, lists: Lists, most_halvings: int) -> list[Candidate]:
    """Every combination, once. An omitted list defaults to the job's own value, or halvings of the batch."""
    totals = lists.global_batches or [own_global_batch(config, gpus)]
    stages = lists.stages or (
        divisors(gpus) if has_auto_stages(config) else [config["dsbatch"].get("stages", 1)]
    )
    if not lists.stages and gpus % stages[0]:
        raise DsbatchError(
            f"The job's {stages[0]} stages do not divide {counted(gpus, 'GPU')}. "
            f"{fewer_stages_fix(stages[0], gpus)}"
        )
    combinations: dict[tuple[int, int, int], None] = {}
    for count, total in product(stages, totals):
        group = config["dsbatch"].get("batch_norm_group") or 1
        groups = max(1, total * count // gpus // group)
        halved = halvings(groups) if group == 1 else [group * size for size in sorted({1, *halvings(groups)})]
        for micro in lists.micro_batches or halved[-most_halvings:]:
            combinations[count, micro, total] = None
        if len(combinations) > MAX_CANDIDATES:
            raise DsbatchError(f"That is over {MAX_CANDIDATES:,} candidates. Shorten the lists.")
    return [Candidate(*combination) for combination in combinations]


def own_global_batch(config: dict[str, Any], gpus: int) -> int:
    return stated_sizes(config).get("global_batch") or launched_sizes(config, Layout(gpus)).global_batch


def halvings(per_rank: int) -> list[int]:
    sizes = [per_rank]
    for size in reversed(divisors(per_rank)):
        if size <= sizes[-1] // 2:
            sizes.append(size)
    return sorted(size for size in sizes if size > 1 or len(sizes) <= 2)


MAX_GPUS = 16_384
