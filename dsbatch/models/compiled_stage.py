"""Running a rank's layers through `torch.compile`, at the one shape that a job with fixed sizes trains at."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from dsbatch.errors import one_line
from dsbatch.models.calling import tensors_of


class CompiledStage:
    """It takes the place of the module's `forward`. Evaluation and an epoch's short step stay eager."""

    def __init__(self, module: nn.Module, note: Callable[[str], None]) -> None:
        """`module` is a pipeline's stage or an `nn.Sequential`. `note` is told if compiling fails."""
        self._module, self._note = module, note
        # `PipelineModule.forward` counts its calls, so it would be compiled again for each.
        self._layers = list(getattr(module, "forward_funcs", None) or module.children())
        self._compiled = torch.compile(_through, dynamic=False)
        self._shapes: list[torch.Size] | None = None
        vars(module)["forward"] = self

    def __call__(self, value: Any) -> Any:
        from torch._dynamo.exc import BackendCompilerFailed

        module, shapes = self._module, [tensor.shape for tensor in tensors_of(value)]
        if module.training and torch.is_grad_enabled() and self._shapes in (None, shapes):
            self._shapes = shapes
            try:
                return self._compiled(self._layers, value)
            except BackendCompilerFailed as error:
                del vars(module)["forward"]
                self._note(f"runs without torch.compile, which failed ({one_line(error)})")
        return type(module).forward(module, value)


def _through(layers: Sequence[Callable[[Any], Any]], value: Any) -> Any:
    for layer in layers:
        value = layer(value)
    return tree_map_only(torch.Tensor, torch.Tensor.contiguous, value)  # As a stage must send it.
