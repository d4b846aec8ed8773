"""Replaying a rank's part of the model as CUDA graphs, with one pair for each micro-batch in flight."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from dsbatch.errors import one_line
from dsbatch.monitor.graph_capture import CapturedPass, UnsuitableError, eager_in_replay_order

_Form = tuple[torch.Size, tuple[int, ...], torch.dtype, bool] | None
"""What a graph is specific to. It is None for an input that is not one tensor."""


class GraphedStage:
    """It takes the place of the module's `forward`, which runs eagerly outside `step`."""

    def __init__(self, module: nn.Module, note: Callable[[str], None], *, keeps_order: bool = False) -> None:
        """`note` is told once for each size why it runs without graphs.

        ZeRO may reduce gradients in the order in which they arrive, and one rank may replay a micro-batch
        while another runs its own eagerly. With `keeps_order`, both ways give one order.
        """
        self._module, self._note = module, note
        self._keeps_order = keeps_order
        self._form: _Form = None
        self._passes: list[CapturedPass] = []
        self._given_up: set[_Form] = set()
        self._is_active = self._may_capture = False
        self.has_captured = False
        """True if the last step tried a capture, which takes time and memory that later steps do not."""
        vars(module)["forward"] = self

    @staticmethod
    def of(module: nn.Module) -> "GraphedStage | None":
        forward = vars(module).get("forward")
        return forward if isinstance(forward, GraphedStage) else None

    @contextmanager
    def step(self, *, is_active: bool, is_full: bool) -> Iterator[None]:
        """A short step replays the micro-batches of the usual size, and runs the others eagerly."""
        self._is_active, self._may_capture, self.has_captured = is_active, is_full, False
        try:
            yield
        finally:
            self._is_active = False
            for each in self._passes:
                each.is_busy = False

    def release(self, *, has_other_layers: bool = False) -> None:
        """Free the graphs and their memory pools."""
        if has_other_layers:
            self._given_up.clear()
        if self._passes:
            self._passes = []
            gc.collect()  # PyTorch keeps the graphs in a class, which is part of a reference cycle.

    def __call__(self, value: Any) -> Any:
        is_training = self._module.training and torch.is_grad_enabled()
        if is_training and self._is_active and (captured := self._pass_for(value)):
            return captured(value)
        if is_training and self._keeps_order:
            return eager_in_replay_order(self._module, value)
        return type(self._module).forward(self._module, value)

    def _pass_for(self, value: Any) -> CapturedPass | None:
        is_tensor = isinstance(value, torch.Tensor)
        form = (value.shape, value.stride(), value.dtype, value.requires_grad) if is_tensor else None
        if self._passes and form != self._form:
            return None
        if free := next((each for each in self._passes if not each.is_busy), None):
            return free
        if not self._may_capture or form in self._given_up:
            return None
        if not is_tensor:
            self._give_up(form, "the stage's input is not one tensor")
            return None
        self._form, self.has_captured = form, True
        try:
            self._passes.append(CapturedPass(self._module, value, is_timed=not self._passes))
            return self._passes[-1]
        except Exception as error:  # A fault of the model itself comes up again in the eager pass.
            cause = str(error) if isinstance(error, UnsuitableError) else one_line(error)
        self._passes = []
        gc.collect()
        self._give_up(form, cause)
        return None

    def _give_up(self, form: _Form, cause: str) -> None:
        self._given_up.add(form)
        self._note(f"runs without CUDA graphs{f' at micro-batch {form[0][0]}' if form else ''}: {cause}")
