"""The Pareto front of speed and memory, and the choices on it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from dsbatch.records import Candidate

NEARLY_AS_FAST = 0.95


@dataclass(frozen=True)
class Choices:
    """The notable candidates among those that fit their budget."""

    fastest: Candidate
    leanest: Candidate
    recommended: Candidate
    """The leanest within 5% of the fastest."""


def mark_front(candidates: Sequence[Candidate]) -> list[Candidate]:
    """The candidates, with `pareto` set on each that no other beats in both speed and memory."""
    costs = [_cost(candidate) for candidate in candidates if candidate.has_figures]

    def beaten(cost: tuple[float, int]) -> bool:
        return any(other != cost and other[0] <= cost[0] and other[1] <= cost[1] for other in costs)

    return [replace(each, pareto=each.has_figures and not beaten(_cost(each))) for each in candidates]


def choose(candidates: Sequence[Candidate]) -> Choices | None:
    by_speed = sorted((candidate for candidate in candidates if candidate.fits), key=_cost)
    if not by_speed:
        return None
    by_memory = sorted(by_speed, key=lambda candidate: candidate.highest_peak_bytes)
    enough = NEARLY_AS_FAST * by_speed[0].samples_per_second
    recommended = next(candidate for candidate in by_memory if candidate.samples_per_second >= enough)
    return Choices(by_speed[0], by_memory[0], recommended)


def _cost(candidate: Candidate) -> tuple[float, int]:
    return -candidate.samples_per_second, candidate.highest_peak_bytes
