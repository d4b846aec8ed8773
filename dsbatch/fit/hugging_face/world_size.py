"""Search for the fewest GPUs on which a job fits."""

from collections.abc import Callable, Mapping, Sequence

_NODE = 8
MOST_GPUS = 1024
"""A trace of ZeRO 3 takes longer with every rank."""
_WORLD_SIZES = (*range(1, _NODE), *range(_NODE, MOST_GPUS + 1, _NODE))


def least_gpus(
    gpus: int,
    need: int,
    sharded_bytes: int,
    budget: int,
    needs_on: Callable[[Sequence[int]], Mapping[int, int]],
) -> int:
    """The fewest GPUs, in whole nodes from 8 up, whose need is within the budget. It is 0 if there are none.

    The job does not fit on `gpus`, with this `need`. Each answer of `needs_on` takes seconds, so the search
    guesses from need = fixed + sharded / GPUs, and tries that guess and the size below it.
    """
    sizes, slope = [size for size in _WORLD_SIZES if size > gpus], float(sharded_bytes)
    least = 0
    while sizes:
        fitting = (size for size in sizes if need - slope * (1 / gpus - 1 / size) <= budget)
        index = sizes.index(next(fitting, sizes[-1]))
        for size, found in sorted(needs_on(sizes[max(0, index - 1) : index + 1]).items()):
            slope = (need - found) / (1 / gpus - 1 / size)
            if found <= budget:
                sizes, least = [each for each in sizes if each < size], size
                break
            sizes, gpus, need = [each for each in sizes if each > size], size, found
    return least
