"""The controller that regroups each step's samples under a token budget.

    sizes = controller.before_step(step)
    while True:
        grouping = controller.regroup(the lengths of all the step's samples)
        controller.start_step()
        run this rank's micro-batches of the grouping, and leave the loop if no rank ran out of memory
        drop its gradients; controller.on_oom(rank)
    record = controller.after_step(loss, samples)

The sizes keep the config's micro-batch and accumulation, and stand only for the global batch.
"""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

import numpy as np
from torch import nn

from dsbatch.batch import Sizes
from dsbatch.monitor.backend import Backend
from dsbatch.monitor.measurement import StepFigures
from dsbatch.monitor.shape_controller import ShapeController
from dsbatch.policy.padding import Padding
from dsbatch.policy.regrouping import NO_RULES, Grouping, GroupingRules
from dsbatch.policy.state import SizeLimits
from dsbatch.policy.tokens import TokenState
from dsbatch.records.run import Step

_ATTENTION_WIDTHS = 5
"""At about this many times its hidden size, a transformer's attention takes as long as its linear layers."""
_BUDGET_CHANGE = 0.1
"""A memory budget that moves by this fraction starts the search again."""


class TokenController(ShapeController):
    _tokens: TokenState
    _padding: Padding
    _lengths: np.ndarray
    _needs_saved_bytes = False

    def regroup(self, lengths: np.ndarray, rules: GroupingRules = NO_RULES) -> Grouping:
        self._lengths, self._own_padding = lengths, self._padding
        padded = self._padding.padded(lengths)
        before = replace(self._tokens, max_samples=self.limits.maximum, rules=rules)
        self._tokens = before.decide(self._step, padded, self._model, self._budgets.in_force)
        assert self._tokens.grouping
        self._lanes = self._tokens.grouping.loads()
        self._has_accumulation = len(self._tokens.grouping.slots) > 1
        return self._tokens.grouping

    def note_padding(self, longest: int, padded_length: int) -> None:
        """Report a collated micro-batch, with the length of its longest sample."""
        self._own_padding = self._own_padding.after_batch(int(longest), padded_length)

    def _bind(self, backend: Backend, limits: SizeLimits) -> None:
        super()._bind(backend, limits)
        sizes, width = backend.sizes, max(backend.ranks.gather([_width_of(backend.module)])[0])
        attention_length = _ATTENTION_WIDTHS * width or math.inf
        self._tokens = TokenState(sizes.data_parallel, sizes.micro_batch, limits.max_tokens, attention_length)
        self._searched_under: Sequence[int] = self._budgets.in_force
        self._last_budget, self._padding = 0, Padding()

    def _decide(self) -> Sizes:
        self._check_budget_can_be_met()
        pairs = list(zip(self._budgets.in_force, self._searched_under, strict=True))
        if any(abs(now - then) > _BUDGET_CHANGE * then for now, then in pairs):
            self._tokens, self._searched_under = self._tokens.searching_again(), self._budgets.in_force
            if self._model and any(now < then for now, then in pairs):
                self._clear_cache()
        return self._take(self._state)

    def _shrink(self, rank: int) -> Sizes:
        self._tokens, self._searched_under = self._tokens.on_oom(self._step, rank), self._budgets.in_force
        return self._running_sizes

    def _can_shrink(self) -> bool:
        tokens = self._tokens
        return self._most_samples() > 1 and not tokens.rules.is_final and not tokens.has_oversized_sample

    def _most_samples(self) -> int:
        assert self._tokens.grouping
        return self._tokens.grouping.most_samples

    def _extra_figures(self) -> Sequence[float]:
        return *super()._extra_figures(), *self._own_padding

    def _learn(self, figures: StepFigures, own_samples: float, *, is_full: bool) -> None:
        # A step that has to refill a released cache is slow, and would let any rival win its trial.
        is_cold, assumed = not self._model or self._is_cache_fresh, self._padding.padded(self._lengths)
        super()._learn(figures, own_samples, is_full=False)
        self._padding = Padding.of_all(figures.extra[2:])
        if self._tokens.rules.may_split:
            self._note_excess(figures)
        if (self._padding.padded(self._lengths) < assumed).any():
            return  # The micro-batches were shorter than their loads say.
        self._learn_shapes(figures)
        is_usual = is_full and self._tokens.rules.may_split and not self._tokens.has_oversized_sample
        if is_usual and figures.is_representative and not is_cold:
            self._tokens = self._tokens.observe(figures.seconds)

    def _record(self, figures: StepFigures, samples: int, epoch: int) -> Step:
        record, tokens = super()._record(figures, samples, epoch), self._tokens
        assert tokens.grouping
        is_changed, self._last_budget = (
            self._replays or self._last_budget not in (0, tokens.budget),
            tokens.budget,
        )
        return replace(
            record,
            micro_batch=tokens.grouping.most_samples,
            accumulation=len(tokens.grouping.slots),
            change=record.change or (dict(tokens.change) if is_changed and tokens.change else None),
            tokens=int(np.minimum(self._lengths, self._padding.padded(self._lengths)).sum()),
            padded_tokens=tokens.grouping.padded_tokens,
            token_budget=tokens.budget,
        )

    def _heap_care(self) -> AbstractContextManager[None]:
        return self._heap_care_for_shapes()


def _width_of(model: nn.Module) -> int:
    """The hidden size: the shorter side that most of the matrices' elements have. 0 if there is no matrix."""
    elements: Counter[int] = Counter()
    for shape in (
        getattr(each, "ds_shape", each.shape) for each in model.parameters()
    ):  # ZeRO 3's own shape.
        if len(shape) == 2:
            elements[min(shape)] += math.prod(shape)
    return max(elements, key=elements.__getitem__, default=0)
