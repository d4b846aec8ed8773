"""Where to cut a list of layers into stages."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from dsbatch.errors import DsbatchError
from dsbatch.units import counted


def balanced_cuts(seconds: Sequence[float], trainable: Sequence[bool], stages: int) -> list[int]:
    """The first layer of each later stage, such that the slowest stage is as quick as it can be.

    Every stage gets a trainable layer, since DeepSpeed cannot build an optimizer without one.
    """
    check_stages(trainable, stages)
    elapsed = [0.0, *accumulate(seconds)]
    learners = [0, *accumulate(map(int, trainable))]
    # For the stages so far, by the layer at which they end: the slowest one's time, and their starts.
    best: dict[int, tuple[float, list[int]]] = {0: (0.0, [])}
    for _ in range(stages):
        longer = {}
        for stop in range(1, len(elapsed)):
            options = [
                (max(slowest, elapsed[stop] - elapsed[start]), start)
                for start, (slowest, _) in best.items()
                if learners[stop] > learners[start]
            ]
            if options:
                slowest, start = min(options)
                longer[stop] = (slowest, [*best[start][1], start])
        best = longer
    return best[len(seconds)][1][1:]


def check_stages(trainable: Sequence[bool], stages: int) -> None:
    if stages > sum(trainable):
        raise DsbatchError(
            f"The model has {counted(sum(trainable), 'layer')} with trainable parameters, too few for "
            f'{counted(stages, "stage")}. Lower "stages".'
        )


def check_cuts(trainable: Sequence[bool], cuts: Sequence[int]) -> None:
    if cuts and cuts[-1] >= len(trainable):
        raise DsbatchError(
            f"Cut {cuts[-1]} is past the model's last layer. "
            f'It has {counted(len(trainable), "layer")}, so "cuts" go from 1 to {len(trainable) - 1}.'
        )
    for stage, (start, stop) in enumerate(pairwise([0, *cuts, len(trainable)])):
        if not any(trainable[start:stop]):
            raise DsbatchError(
                f"Stage {stage} (layers {start} to {stop - 1}) has no trainable parameter, and DeepSpeed "
                'needs one on each stage. Move the cut, or leave "cuts" out.'
            )
