"""What the strategies for uneven samples know of memory: a `ShapeModel` that learns from each step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dsbatch.policy.by_samples import StartingPoint
from dsbatch.policy.memory_model import RankMemoryModel
from dsbatch.policy.micro_batch import OutOfBudgetError
from dsbatch.policy.shape_model import Load, ShapeModel
from dsbatch.policy.speedups import NO_SPEEDUPS, SpeedupOffer, Speedups
from dsbatch.policy.state import Budgets
from dsbatch.policy.step_figures import StepFigures
from dsbatch.records.memory_usage import ExpectedPeak
from dsbatch.units import MIB, format_bytes

_HOPELESS_STEPS = 3
_SURPRISE = 0.01
"""A peak this far above its bound, as a fraction of the budget, is more than noise."""
_EXCEEDED = (
    "A step exceeded the memory budget, and smaller micro-batches would not help: the cause is a "
    "long sample, or the update. The step was taken, and its record shows the peak."
)


@dataclass(frozen=True, eq=False)
class ShapeMemory:
    job: StartingPoint
    model: ShapeModel | None = None
    """None until a step has been measured."""
    lanes: Sequence[Sequence[Load]] = ()
    """The micro-batches of the coming step, on a few ranks that include the fullest."""
    has_accumulation: bool = False
    speedups: Speedups = Speedups()  # noqa: RUF009
    offer: SpeedupOffer = NO_SPEEDUPS
    _steps_over_budget: int = 0
    _lowest_budgets_met: np.ndarray | float = math.inf
    _excess: str = ""

    def with_speedups(self, speedups: Speedups, offer: SpeedupOffer) -> "ShapeMemory":
        model = self.model and replace(self.model, speedups=speedups, offer=offer)
        return replace(self, model=model, speedups=speedups, offer=offer)

    def expected_peak(self, bucket: int) -> ExpectedPeak | None:
        if not self.model or not self.model.can_predict:
            return None
        peak = self.model.peak_bytes({load for lane in self.lanes for load in lane})[bucket]
        return ExpectedPeak(int(peak), int(self.model.resting_bytes[bucket]), shapes_vary=True)

    def observe(
        self, figures: StepFigures, ranks: Sequence[RankMemoryModel], budgets: Budgets
    ) -> tuple["ShapeMemory", bool]:
        """Also returns True if the peak passed its bound. The cache's fragments may be the cause of that."""
        if not figures.is_representative or not ranks:
            return self, False
        assert figures.shapes
        peaks = figures.shapes.pass_peak_bytes
        held = figures.shapes.held_bytes
        before = self.model
        if not before:
            held = np.array([rank.resting_bytes for rank in ranks])
            peaks = np.maximum(peaks, [max(rank.peaks.values()) for rank in ranks])
            before = ShapeModel(self.job.buckets.stages, held, speedups=self.speedups, offer=self.offer)
        unseen_bytes = 0 if self.has_accumulation else max(rank.gradient_bytes for rank in ranks)
        model = before.after_step(self.lanes, peaks, held, self.job.most_in_flight, unseen_bytes)
        is_surprise = np.any(
            model.margin_bytes - before.margin_bytes > _SURPRISE * np.array(budgets.in_force)
        )
        return replace(self, model=model), bool(is_surprise)

    def observe_excess(
        self, figures: StepFigures, budgets: Budgets, *, can_shrink: bool
    ) -> tuple["ShapeMemory", str | None]:
        """Also returns any warning. One long sample that exceeds the budget must not end the job."""
        if not figures.is_representative:
            return self, None
        floors = np.array([peak.floor_bytes for peak in figures.peaks])
        allowed = budgets.configured
        if (floors <= allowed).all():
            met = np.minimum(self._lowest_budgets_met, allowed)
            return replace(self, _lowest_budgets_met=met, _steps_over_budget=0), None
        fullest = int((floors - allowed).argmax())
        needed = int(floors[fullest])
        excess = (
            f"{self.job.buckets.names[fullest]} needs {format_bytes(needed)}, and its budget is "
            f'{format_bytes(allowed[fullest])}. Give each rank "{math.ceil(needed * 1.05 / MIB)}MiB" or '
            "more, or use shorter samples."
        )
        steps = self._steps_over_budget + 1
        warning = _EXCEEDED if steps >= _HOPELESS_STEPS or not can_shrink else None
        return replace(self, _steps_over_budget=steps, _excess=excess), warning

    def check_budget_can_be_met(self, budgets: Budgets) -> None:
        if self._steps_over_budget < _HOPELESS_STEPS or not self.job.has_users_budget:
            return
        if np.greater(self._lowest_budgets_met, budgets.configured).any():
            raise OutOfBudgetError(f"Even the smallest micro-batches do not fit: {self._excess}")
