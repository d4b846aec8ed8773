"""Proposals for further trials from Optuna's TPE sampler."""

from collections.abc import Iterator, Mapping
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from dsbatch.tune.space import Point, Space

_MAX_PROPOSALS = 20


def proposals(space: Space, scores: Mapping[Point, float | None], seed: int) -> Iterator[Point]:
    """Yield proposed points, which may be invalid or already tried.

    A trial with no score counts as the worst.
    """
    sizes = sorted({size for total in space.global_batches for size in space.micro_batches(total)})
    lists = [sizes, space.global_batches, *(axis.values for axis in space.axes)]
    ranges = {str(number): _range(list(values)) for number, values in enumerate(lists)}
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler = optuna.samplers.TPESampler(seed=seed + len(scores), n_startup_trials=1)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    worst = min((score for score in scores.values() if score is not None), default=0) - 1
    for point, score in scores.items():
        values = [point.micro_batch, point.global_batch, *map(point.value, space.axes)]
        if all(value in listed for value, listed in zip(values, lists, strict=True)):
            indices = {
                name: listed.index(value) for name, listed, value in zip(ranges, lists, values, strict=True)
            }
            value = worst if score is None else score
            study.add_trial(optuna.trial.create_trial(params=indices, distributions=ranges, value=value))
    for _ in range(_MAX_PROPOSALS):
        trial = study.ask(ranges)
        size, total, *rest = (listed[trial.params[name]] for name, listed in zip(ranges, lists, strict=True))
        point = Point(size, total)
        for axis, value in zip(space.axes, rest, strict=True):
            point = point.at(axis, value)
        yield point
        study.tell(trial, state=optuna.trial.TrialState.FAIL)


def _range(values: list[Any]) -> BaseDistribution:
    if all(type(value) in (int, float) for value in values):
        return IntDistribution(0, len(values) - 1)
    return CategoricalDistribution(range(len(values)))
