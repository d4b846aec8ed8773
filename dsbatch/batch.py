"""The arithmetic of `global batch = micro-batch × accumulation × data-parallel ranks`."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf, isqrt
from numbers import Integral

from dsbatch.errors import DsbatchError
from dsbatch.units import counted

MAX_SIZE = 10**9


@dataclass(frozen=True)
class Sizes:
    """Batch sizes that satisfy DeepSpeed's rule: global batch = micro-batch × accumulation × DP size."""

    micro_batch: int
    """Samples in one forward pass on one rank."""
    accumulation: int
    """Micro-batches in one optimizer step."""
    data_parallel: int
    """The data-parallel size: world size / (pipeline × tensor × context-parallel size)."""

    @property
    def global_batch(self) -> int:
        """Samples in one optimizer step, over all ranks."""
        return self.micro_batch * self.accumulation * self.data_parallel

    @property
    def per_rank(self) -> int:
        """The per-rank batch: the samples that one data-parallel rank processes in an optimizer step."""
        return self.micro_batch * self.accumulation

    def as_dict(self) -> dict[str, int]:
        return {"global_batch": self.global_batch, **vars(self)}

    def __str__(self) -> str:
        return (
            f"global batch {self.global_batch} = micro-batch {self.micro_batch} × accumulation "
            f"{self.accumulation} × {counted(self.data_parallel, 'data-parallel rank')}"
        )


class SizeError(DsbatchError, ValueError):
    """The requested batch sizes are not valid on this number of GPUs.

    `nearest` holds the nearest valid sizes on the same GPUs. If all three sizes were given, `fitting_gpus` is
    the world size at which they would be valid, if there is one.
    """

    def __init__(
        self, cause: str, fix: str = "", nearest: Sequence[Sizes] = (), fitting_gpus: int | None = None
    ) -> None:
        super().__init__(f"{cause} {fix}".strip())
        self.cause = cause
        self.fix = fix
        self.nearest = tuple(nearest)
        self.fitting_gpus = fitting_gpus


def solve(
    gpus: int,
    *,
    pp: int = 1,
    tp: int = 1,
    cp: int = 1,
    global_batch: int | None = None,
    micro_batch: int | None = None,
    accumulation: int | None = None,
    max_micro_batch: int | None = None,
) -> Sizes:
    """Compute the sizes that are not given. Raises `SizeError` if no exact solution exists; never rounds.

    Where there is a choice, the accumulation is as small as `max_micro_batch` allows. Without that limit
    it is 1, as in DeepSpeed. If only the accumulation is given, the micro-batch is `max_micro_batch`, or 1.

    >>> print(solve(gpus=8, pp=2, global_batch=512, max_micro_batch=24))
    global batch 512 = micro-batch 16 × accumulation 8 × 4 data-parallel ranks
    """
    ranks = data_parallel(gpus, pp=pp, tp=tp, cp=cp)
    total, micro, steps, limit = (
        None if value is None else _checked_size(name, value)
        for name, value in (
            ("global batch", global_batch),
            ("micro-batch", micro_batch),
            ("accumulation", accumulation),
            ("largest micro-batch", max_micro_batch),
        )
    )
    if micro and limit and micro > limit:
        raise SizeError(f"Micro-batch {micro} is above the limit of {limit}.", "Give only one of the two.")
    if total is None:
        if not (micro or steps or limit):
            raise SizeError("No size is given.", "Give a global batch, a micro-batch or an accumulation.")
        return Sizes(micro or limit or 1, steps or 1, ranks)

    per_rank = total // ranks
    chosen = micro or (per_rank // steps if steps else _largest_divisor(per_rank, limit or per_rank))
    if 0 < chosen <= (limit or chosen):
        sizes = Sizes(chosen, steps or per_rank // chosen, ranks)
        if sizes.global_batch == total:
            return sizes
    raise _unsolvable_error(total, micro, steps, limit, ranks, gpus // ranks)


def data_parallel(gpus: int, *, pp: int = 1, tp: int = 1, cp: int = 1) -> int:
    """The data-parallel size. ZeRO shards state across these ranks, and never lowers their number."""
    gpus = _checked_size("number of GPUs", gpus)
    parallel_sizes = {"pipeline": pp, "tensor": tp, "context": cp}
    pp, tp, cp = (_checked_size(f"{name}-parallel size", size) for name, size in parallel_sizes.items())
    gpus_per_replica = pp * tp * cp
    if gpus % gpus_per_replica:
        layout = " × ".join(f"{name}-parallel {size}" for name, size in parallel_sizes.items() if size > 1)
        counts = " or ".join(
            str(count * gpus_per_replica) for count in _nearest_quotients(gpus, gpus_per_replica)
        )
        raise SizeError(
            f"One model replica takes {gpus_per_replica} GPUs ({layout}), "
            f"which does not divide the world size, {gpus}.",
            f"Use {counts} GPUs, or change the parallel sizes.",
        )
    return gpus // gpus_per_replica


def micro_batch_choices(
    per_rank: int,
    minimum: int = 1,
    maximum: float = inf,
    multiple_of: int = 1,
    accumulation_multiple_of: int = 1,
) -> list[int]:
    """The valid micro-batches for a per-rank batch, in ascending order.

    A per-rank batch that is smaller than `minimum` runs as a single micro-batch.
    """
    return [
        size
        for size in divisors(per_rank)
        if min(minimum, per_rank) <= size <= maximum
        and size % multiple_of == 0
        and per_rank // size % accumulation_multiple_of == 0
    ]


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def _checked_size(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not 1 <= int(value) <= MAX_SIZE:
        raise SizeError(f"The {name} is {value!r}.", f"Give a whole number from 1 to {MAX_SIZE:,}.")
    return int(value)


def _largest_divisor(number: int, limit: int) -> int:
    return max((n for n in divisors(number) if n <= limit), default=0)


def _nearest_quotients(number: int, unit: int) -> list[int]:
    """`number / unit` rounded down (to at least 1) and rounded up, the nearer result first."""
    counts = {max(1, number // unit), -(-number // unit)}
    return sorted(counts, key=lambda count: (abs(count * unit - number), count))


def _unsolvable_error(
    total: int, micro: int | None, steps: int | None, limit: int | None, ranks: int, gpus_per_replica: int
) -> SizeError:
    named = (("micro-batch", micro), ("accumulation", steps))
    factors = " × ".join(
        [*(f"{name} {size}" for name, size in named if size), counted(ranks, "data-parallel rank")]
    )
    per_rank_unit = (micro or 1) * (steps or 1)
    unit = per_rank_unit * ranks
    if micro and steps:
        cause = f"Global batch {total} is not {factors} ({unit})."
    elif total % unit == 0:
        cause = f"Global batch {total} with {factors} needs micro-batch {total // unit}, above {limit}."
    elif total % ranks == 0:
        cause = f"Global batch {total} is not a multiple of {factors} ({unit})."
    else:
        cause = f"Global batch {total} cannot be split evenly over {counted(ranks, 'data-parallel rank')}."
    if total % ranks:
        cause += f" No micro-batch can work, as {ranks} does not divide {total}."

    nearest = _nearest(total, micro, steps, limit, ranks)
    offers = [
        f"global batch {sizes.global_batch} with micro-batch {sizes.micro_batch} and accumulation "
        f"{sizes.accumulation}"
        for sizes in nearest
    ]
    fix = f"Nearest that work: {'; '.join(offers)}."
    fitting_data_parallel, rest = divmod(total, per_rank_unit)
    if not rest and micro and steps:
        fix += f" Unchanged, the sizes fit {counted(fitting_data_parallel * gpus_per_replica, 'rank')}."
        return SizeError(cause, fix, nearest, fitting_data_parallel * gpus_per_replica)
    if not rest and total % ranks:
        counts = divisors(fitting_data_parallel)
        around = [*(n for n in counts if n < ranks)][-1:] + [*(n for n in counts if n > ranks)][:1]
        fix += f" Or use {' or '.join(counted(count * gpus_per_replica, 'GPU') for count in around)}."
    return SizeError(cause, fix, nearest)


def _nearest(total: int, micro: int | None, steps: int | None, limit: int | None, ranks: int) -> list[Sizes]:
    """The nearest valid sizes. Those that keep the global batch come first, as it affects convergence."""
    found = []
    if total % ranks == 0:
        per_rank = total // ranks
        wanted = min(micro or max(1, per_rank // (steps or 1)), limit or per_rank)
        kept = _largest_divisor(per_rank, wanted)
        found.append(Sizes(kept, per_rank // kept, ranks))
    if micro:
        if not any(sizes.micro_batch == micro for sizes in found):
            found += [Sizes(micro, count, ranks) for count in _nearest_quotients(total, micro * ranks)]
        if steps:
            found.append(Sizes(micro, steps, ranks))
    elif steps:
        found += [
            Sizes(min(size, limit or size), steps, ranks) for size in _nearest_quotients(total, steps * ranks)
        ]
    else:
        for per_rank in _nearest_quotients(total, ranks):
            size = _largest_divisor(per_rank, limit or per_rank)
            found.append(Sizes(size, per_rank // size, ranks))
        if limit and limit * ranks <= total:  # The nearest per-rank batch may be prime: micro-batch 1.
            found += [Sizes(limit, count, ranks) for count in _nearest_quotients(total, limit * ranks)]
    return list(dict.fromkeys(found))


def default_norm_group(sizes: Sizes, most_micro_batch: float = inf) -> int:
    """The samples that BatchNorm takes its statistics over: the micro-batch that a run starts at."""
    most = min(sizes.micro_batch, most_micro_batch)
    return max((size for size in divisors(sizes.per_rank) if size <= most), default=1)
