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
    """Batch sizes that satisfy DeepSpeed's rule."""

    micro_batch: int
    """Samples in one forward pass on one rank."""
    accumulation: int
    """Micro-batches in one optimizer step."""
    data_parallel: int
    """Copies of the model: GPUs / (pipeline × tensor × context parallelism)."""

    @property
    def global_batch(self) -> int:
        """Samples in one optimizer step, over all ranks."""
        return self.micro_batch * self.accumulation * self.data_parallel

    @property
    def per_rank(self) -> int:
        """A data-parallel rank's samples in a step."""
        return self.micro_batch * self.accumulation

    def as_dict(self) -> dict[str, int]:
        return {"global_batch": self.global_batch, **vars(self)}

    def __str__(self) -> str:
        return (
            f"global batch {self.global_batch} = micro-batch {self.micro_batch} × accumulation "
            f"{self.accumulation} × {counted(self.data_parallel, 'data-parallel rank')}"
        )


class SizeError(DsbatchError, ValueError):
    """Sizes that cannot be met.

    `nearest` holds some that can, on the same GPUs. Where all three sizes were given,
    `fitting_gpus` is the number of GPUs that they are right for, if there is one.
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
    """Complete the sizes that are given. Nothing is rounded: if there is no answer, raise `SizeError`.

    Where there is a choice, the accumulation is as small as `max_micro_batch` allows. That is 1
    with no limit, as in DeepSpeed. An accumulation alone gets `max_micro_batch`, or else 1.

    >>> print(solve(gpus=8, pp=2, global_batch=512, max_micro_batch=24))
    global batch 512 = micro-batch 16 × accumulation 8 × 4 data-parallel ranks
    """
    ranks = data_parallel(gpus, pp=pp, tp=tp, cp=cp)
    total, micro, steps, limit = (
        None if value is None else _whole(name, value)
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
    raise _no_answer(total, micro, steps, limit, ranks, gpus // ranks)


def data_parallel(gpus: int, *, pp: int = 1, tp: int = 1, cp: int = 1) -> int:
    """The number of copies of the model. ZeRO shards within them, and never lowers it."""
    gpus = _whole("number of GPUs", gpus)
    splits = {"pipeline": pp, "tensor": tp, "context": cp}
    pp, tp, cp = (_whole(f"{name}-parallel size", size) for name, size in splits.items())
    per_copy = pp * tp * cp
    if gpus % per_copy:
        layout = " × ".join(f"{name}-parallel {size}" for name, size in splits.items() if size > 1)
        counts = " or ".join(str(count * per_copy) for count in _around(gpus, per_copy))
        raise SizeError(
            f"One copy of the model takes {per_copy} GPUs ({layout}), which does not divide {gpus}.",
            f"Use {counts} GPUs, or split the model another way.",
        )
    return gpus // per_copy


def micro_batch_choices(
    per_rank: int,
    minimum: int = 1,
    maximum: float = inf,
    multiple_of: int = 1,
    accumulation_multiple_of: int = 1,
) -> list[int]:
    """The micro-batches that a per-rank batch can be run at, rising. One below `minimum` is taken whole."""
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


def _whole(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not 1 <= int(value) <= MAX_SIZE:
        raise SizeError(f"The {name} is {value!r}.", f"Give a whole number from 1 to {MAX_SIZE:,}.")
    return int(value)


def _largest_divisor(number: int, limit: int) -> int:
    return max((n for n in divisors(number) if n <= limit), default=0)


def _around(number: int, unit: int) -> list[int]:
    """How many of `unit` lie just below and just above `number`, the nearer first."""
    counts = {max(1, number // unit), -(-number // unit)}
    return sorted(counts, key=lambda count: (abs(count * unit - number), count))


def _no_answer(
    total: int, micro: int | None, steps: int | None, limit: int | None, ranks: int, per_copy: int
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
        cause = f"Global batch {total} cannot be shared by {counted(ranks, 'data-parallel rank')}."
    if total % ranks:
        cause += f" No micro-batch can work, as {ranks} does not divide {total}."

    nearest = _nearest(total, micro, steps, limit, ranks)
    offers = [
        f"global batch {sizes.global_batch} with micro-batch {sizes.micro_batch} and accumulation "
        f"{sizes.accumulation}"
        for sizes in nearest
    ]
    fix = f"Nearest that work: {'; '.join(offers)}."
    share, rest = divmod(total, per_rank_unit)
    if not rest and micro and steps:
        fix += f" As they are, the sizes fit {counted(share * per_copy, 'rank')}."
        return SizeError(cause, fix, nearest, share * per_copy)
    if not rest and total % ranks:
        counts = divisors(share)
        around = [*(n for n in counts if n < ranks)][-1:] + [*(n for n in counts if n > ranks)][:1]
        fix += f" Or use {' or '.join(counted(count * per_copy, 'GPU') for count in around)}."
    return SizeError(cause, fix, nearest)


def _nearest(total: int, micro: int | None, steps: int | None, limit: int | None, ranks: int) -> list[Sizes]:
    """Sizes that work: first those that keep the global batch, as it decides what is learned."""
    found = []
    if total % ranks == 0:
        per_rank = total // ranks
        wanted = min(micro or max(1, per_rank // (steps or 1)), limit or per_rank)
        kept = _largest_divisor(per_rank, wanted)
        found.append(Sizes(kept, per_rank // kept, ranks))
    if micro:
        if not any(sizes.micro_batch == micro for sizes in found):
            found += [Sizes(micro, count, ranks) for count in _around(total, micro * ranks)]
        if steps:
            found.append(Sizes(micro, steps, ranks))
    elif steps:
        found += [Sizes(min(size, limit or size), steps, ranks) for size in _around(total, steps * ranks)]
    else:
        for per_rank in _around(total, ranks):
            size = _largest_divisor(per_rank, limit or per_rank)
            found.append(Sizes(size, per_rank // size, ranks))
        if limit and limit * ranks <= total:  # The very nearest may be a prime, with a micro-batch of 1.
            found += [Sizes(limit, count, ranks) for count in _around(total, limit * ranks)]
    return list(dict.fromkeys(found))
