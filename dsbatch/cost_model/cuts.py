"""Where to cut a list of layers into stages."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import numpy as np

from dsbatch.cost_model.costs import Bounds, Costs
from dsbatch.cost_model.schedule import Floats
from dsbatch.cost_model.tables import Positions, running, spans
from dsbatch.errors import DsbatchError
from dsbatch.units import counted

_MOST_TRIED = 5000
_MOST_POSITIONS = 128
# Effort is counted in array elements. The numpy calls of one tick take as long as this many.
_TICK_EFFORT = 3000


@dataclass(frozen=True)
class Cuts:
    cuts: list[int]
    gap: float | None
    """The fraction of the step time that other cuts that fit might save.

    It is 0 if these cuts are proved best, and None if they do not fit.
    """
    seconds: float


def best_cuts(
    costs: Costs, budgets: Sequence[float], effort: float, positions: Positions | None = None
) -> Cuts:
    """The cuts with the shortest step within each stage's budget, or else those that exceed it least.

    Every stage gives a lower bound on the step time. The sets of cuts with the lowest bounds are simulated,
    as many as `effort` allows. The best of them is optimal if its time is below the bound of every set that
    was not simulated. Otherwise a local search moves its cuts for as long as that helps.

    With `positions`, only those are tried as cuts, and the gap is that among them.
    """
    if positions is None:
        positions = np.arange(costs.layers + 1)
    stages = len(budgets)
    floors = costs.least_seconds(stages, positions)
    memory = costs.memory(positions)
    holding = costs.in_flight(stages)
    max_in_flight = {budget: memory.max_in_flight(budget) for budget in set(budgets)}
    always_fitting = {budget: counts.min() for budget, counts in max_in_flight.items()}

    @cache
    def table(budget: float, held: int) -> Floats:
        if held <= always_fitting[budget]:
            return floors
        return np.where(max_in_flight[budget] >= held, floors, np.inf)

    tables = list(map(table, budgets, holding))
    each_way = costs.ticks(stages) + 2 * stages * len(floors)
    bounds, untried = lowest(tables, int(min(max(1, effort / each_way), _MOST_TRIED)))
    if bounds.size:
        seconds = costs.step_seconds(positions[bounds])
        best, least = bounds[:, seconds.argmin()], float(seconds.min())
        each_round = costs.ticks(stages) * (4 * stages + _TICK_EFFORT / stages)
        for _ in range(int(effort / each_round) if untried < least else 0):
            near = _neighbours(best, tables)
            seconds = costs.step_seconds(positions[near])
            if seconds.min() >= least:
                break
            best, least = near[:, seconds.argmin()], float(seconds.min())
        return Cuts(positions[best[1:-1]].tolist(), max(0.0, round(1 - untried / least, 9)), least)
    excess = [
        np.where(floors < np.inf, memory.peak_bytes(held) - budget, np.inf)
        for budget, held in zip(budgets, holding, strict=True)
    ]
    cuts = positions[lowest(excess, 1)[0][1:-1, 0]].tolist()
    return Cuts(cuts, None, costs.seconds_with(cuts))


def quick_cuts(costs: Costs, budgets: Sequence[float], effort: float, known: Sequence[int]) -> Cuts:
    """Like `best_cuts`, at a cost that grows only in proportion to the layers. `known` are valid cuts.

    In a deep model it searches among evenly spaced layers, and then among all layers near what it has found.
    """
    stride = math.ceil(costs.layers / _MOST_POSITIONS)
    spaced = np.unique([*range(0, costs.layers, stride), *known, costs.layers])
    found = best_cuts(costs, budgets, effort, spaced)
    if stride == 1:
        return found
    near = np.add.outer(found.cuts, np.arange(-2 * stride, 2 * stride + 1)).clip(0, costs.layers)
    return best_cuts(costs, budgets, effort, np.unique([0, *near.flat, costs.layers]))


def _neighbours(bounds: Bounds, tables: Sequence[Floats]) -> Bounds:
    """`bounds`, and its neighbours that fit.

    A neighbour has one cut, all cuts from one on, or all cuts up to one, moved by a layer.
    """
    count = len(bounds) - 2
    moves = np.hstack([np.eye(count), np.tri(count), np.tri(count).T]).astype(np.int64)
    moves = np.pad(np.hstack([moves, -moves]), ((1, 1), (1, 0)))
    near = bounds[:, None] + moves
    fitting = [table[near[stage], near[stage + 1]] < np.inf for stage, table in enumerate(tables)]
    return near[:, np.all(fitting, axis=0)]


def lowest(tables: Sequence[Floats], count: int) -> tuple[Bounds, float]:
    """The `count` sets of cuts with the lowest maximum over stages, and the lowest maximum of any other set.

    `tables[stage][start, stop]` is a stage's cost, and is infinite where that stage is impossible.
    """
    # By a stage's first layer: the lowest maximum that this stage and all later ones can reach.
    ahead = [np.append(np.full(len(tables[0]) - 1, np.inf), -np.inf)]
    for table in reversed(tables[1:]):
        ahead.insert(0, np.maximum(table, ahead[0]).min(axis=1))
    bounds, highest, untried = np.zeros((1, 1), dtype=np.int64), np.array([-np.inf]), np.inf
    for table, rest in zip(tables, ahead, strict=True):
        reached = np.maximum(np.maximum(table[bounds[-1]], rest), highest[:, None])
        ways, stops = np.nonzero(reached < np.inf)
        highest = reached[ways, stops]
        if len(highest) > count:
            order = np.argpartition(highest, count)
            untried = min(untried, highest[order[count]])
            ways, stops, highest = ways[order[:count]], stops[order[:count]], highest[order[:count]]
        bounds = np.vstack([bounds[:, ways], stops])
    return bounds, float(untried)


def even_cuts(amounts: Sequence[float], trainable: Sequence[bool], stages: int) -> list[int]:
    """The cuts that minimise the largest stage's sum of `amounts`."""
    table = np.where(spans(running(trainable)) > 0, spans(running(amounts)), np.inf)
    cuts: list[int] = lowest([table] * stages, 1)[0][1:-1, 0].tolist()
    return cuts


def check_stages(trainable: Sequence[bool], stages: int) -> None:
    """Every stage needs a trainable layer, since DeepSpeed cannot build an optimizer without one."""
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
