"""What the controllers for samples of uneven length share: a `ShapeModel` that learns from each step."""

import math
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from dsbatch.monitor.backend import Backend
from dsbatch.monitor.controller import Controller
from dsbatch.monitor.measurement import StepFigures
from dsbatch.policy.micro_batch import OutOfBudgetError
from dsbatch.policy.shape_model import Load, ShapeModel
from dsbatch.policy.state import SizeLimits
from dsbatch.units import MIB, format_bytes

_HOPELESS_STEPS = 3
_SURPRISE = 0.01
"""A peak this far above its bound, as a fraction of the budget, is more than noise."""


class ShapeController(Controller):
    _model: ShapeModel | None
    """None until a step has been measured."""
    _lanes: Sequence[Sequence[Load]]
    """The micro-batches of the coming step, on a few ranks that include the fullest."""
    _has_accumulation: bool
    _held_bytes: int
    _passes_bytes: int
    """The peak of forward and backward, or 0 if the backend does not say when they end."""

    def start_step(self, data_seconds: float = 0) -> None:
        super().start_step(data_seconds)
        self._held_bytes, self._passes_bytes = self._meter.held_bytes(), 0

    def _bind(self, backend: Backend, limits: SizeLimits) -> None:
        super()._bind(backend, limits)
        self._model, self._lanes = None, ()
        self._steps_over_budget = 0
        self._lowest_budgets_met = np.full(len(self._budgets.configured), math.inf)
        backend.before_update = self._note_peak_of_passes

    def _note_peak_of_passes(self) -> None:
        """The update's own peak does not depend on the shapes, and would hide the one that does."""
        self._passes_bytes = self._meter.peak_bytes()

    def _extra_figures(self) -> Sequence[float]:
        return self._passes_bytes or self._meter.peak_bytes(), self._held_bytes

    def _learn_shapes(self, figures: StepFigures) -> None:
        """Call it after `_learn`, which measures the first step."""
        ranks = self._state.current.ranks
        if not figures.is_representative or not ranks:
            return
        peaks, held = np.array(self._measurer.buckets.highest(figures.extra[:2]))
        if not self._model:
            held = np.array([rank.resting_bytes for rank in ranks])
            peaks = np.maximum(peaks, [max(rank.peaks.values()) for rank in ranks])
            self._model = ShapeModel(self._measurer.buckets.stages, held)
        unseen_bytes = 0 if self._has_accumulation else max(rank.gradient_bytes for rank in ranks)
        margin = self._model.margin_bytes
        self._model = self._model.after_step(
            self._lanes, peaks, held, self._measurer.most_in_flight, unseen_bytes
        )
        if np.any(self._model.margin_bytes - margin > _SURPRISE * np.array(self._budgets.in_force)):
            self._clear_cache()  # Its fragments may be the cause, and would otherwise keep the margin up.

    def _note_excess(self, figures: StepFigures) -> None:
        """One long sample may not fit the budget. That must not end a job that would otherwise go on."""
        floors, budgets = np.array([each.floor_bytes for each in figures.peaks]), self._budgets.configured
        if not figures.is_representative:
            return
        if (floors <= budgets).all():
            self._lowest_budgets_met = np.minimum(self._lowest_budgets_met, budgets)
            self._steps_over_budget = 0
            return
        self._steps_over_budget += 1
        fullest = int((floors - budgets).argmax())
        name, needed = self._measurer.buckets.names[fullest], int(floors[fullest])
        self._excess = (
            f"{name} needs {format_bytes(needed)}, and its budget is {format_bytes(budgets[fullest])}. "
            f'Give each rank "{math.ceil(needed * 1.05 / MIB)}MiB" or more, or use shorter samples.'
        )
        if (
            self._steps_over_budget >= _HOPELESS_STEPS or not self._can_shrink()
        ) and self._backend.ranks.rank == 0:
            warnings.warn(
                "A step exceeded the memory budget, and smaller micro-batches would not help: the cause is a "
                "long sample, or the update. The step was taken, and its record shows the peak.",
                stacklevel=1,
            )

    def _check_budget_can_be_met(self) -> None:
        is_unmet = (self._lowest_budgets_met > self._budgets.configured).any()
        is_users = self._budget and not self._budget.is_implied
        if self._steps_over_budget >= _HOPELESS_STEPS and is_unmet and is_users:
            self._steps_over_budget = 0
            raise OutOfBudgetError(f"Even the smallest micro-batches do not fit: {self._excess}")

    def _heap_care_for_shapes(self) -> AbstractContextManager[None]:
        if self._backend.device.type != "cpu" or not self._model:
            return nullcontext()
        own, held_bytes = self._bucket, self._meter.held_bytes
        peak = self._model.peak_bytes({load for lane in self._lanes for load in lane})[own]
        figures = (
            self._budgets.in_force[own],
            max(int(peak), held_bytes()),
            int(self._model.resting_bytes[own]),
        )
        return self._keeping_heap_within(*figures, shapes_vary=True)
