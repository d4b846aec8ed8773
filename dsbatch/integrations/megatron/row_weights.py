"""Keeping the gradient of Megatron's loss when a step's rows run in other micro-batches.

Megatron divides each micro-batch's loss by its own unmasked tokens, so with a mask a token's weight depends
on the grouping. Each row's gradient is therefore scaled to the weight that it had in the micro-batch that it
was loaded in. The loss's value, which Megatron logs and checks, stays as it is.
"""

import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import schedules
from torch import distributed, nn
from torch.autograd.function import BackwardCFunction

from dsbatch.overrides import override
from dsbatch.policy.loss_kinds import DECLARED_KINDS, way_out

_MASK = "loss_mask"
_NO_MEAN = f"the loss is not the mean of the model's per-token losses under the batch's {_MASK}"
_MASKS_UNDER_CP = (
    "with --context-parallel-size and masked tokens, each rank divides by its own tokens. "
    "With --calculate-per-token-loss, any micro-batch has the same gradient."
)


class LoadedRows(NamedTuple):
    """What is known of a micro-batch before its loss. A rank that loads no data has none."""

    mask: torch.Tensor | None
    tokens: torch.Tensor | None
    """For each row, the unmasked tokens of the micro-batch that it was loaded in."""


def mask_of(batch: Any) -> torch.Tensor | None:
    mask = batch.get(_MASK) if isinstance(batch, Mapping) else None
    return mask if isinstance(mask, torch.Tensor) and mask.dim() > 1 else None


def tokens_by_row(masks: torch.Tensor, loaded_size: int) -> torch.Tensor:
    """`masks` has the rows of whole micro-batches, as they were loaded."""
    tokens = masks.reshape(len(masks) // loaded_size, -1).sum(dim=1, dtype=torch.float32)
    return tokens.clamp(min=1).repeat_interleave(loaded_size)


class RowWeights:
    """Checks and weights the losses of one attempt at a step."""

    def __init__(
        self, size: int, loaded_size: int, rows_of: Callable[[int], LoadedRows | None], loss_kind: str
    ) -> None:
        """`rows_of` takes the number of a micro-batch."""
        self._size = size
        self._loaded_size = loaded_size
        self._rows_of = rows_of
        self._kind = loss_kind
        self._has_cp = parallel_state.get_context_parallel_world_size() > 1
        self._losses = 0
        self._is_unproven: Any = False
        """It may be a tensor, which is read only once, as that waits for the device."""
        self._masks_under_cp = False
        self._last_chunk: nn.Module | None = None
        self._output: weakref.ref[torch.Tensor] | None = None

    def expect_output_of(self, last_chunk: nn.Module) -> "RowWeights":
        """Also require that the loss function gets that module's own output, which no code has mixed."""
        self._last_chunk = last_chunk
        return self

    def install(self, undo: ExitStack) -> None:
        stock = schedules.forward_step_calc_loss

        def calculate_loss(
            model: Any, output_tensor: Any, loss_func: Any, config: Any, *args: Any, **kwargs: Any
        ) -> Any:
            weighted = loss_func and partial(self._loss, loss_func, config.calculate_per_token_loss)
            return stock(model, output_tensor, weighted, config, *args, **kwargs)

        def note_output(_: nn.Module, __: Any, output: Any) -> None:
            self._output = weakref.ref(output) if isinstance(output, torch.Tensor) else None

        override(undo, schedules, forward_step_calc_loss=calculate_loss)
        if self._last_chunk is not None:
            undo.enter_context(self._last_chunk.register_forward_hook(note_output))

    def finding(self) -> str | None:
        """After the passes: why they have not kept the gradient on this rank."""
        if self._kind == "approximate" or not self._is_unproven:
            return None
        return _MASKS_UNDER_CP if self._masks_under_cp else f"{_NO_MEAN}. {way_out(self._kind)}"

    def _loss(self, stock: Callable[..., Any], is_per_token: bool, output: Any, **kwargs: Any) -> Any:
        result = stock(output, **kwargs)
        if kwargs or not torch.is_grad_enabled():  # It is an evaluation.
            return result
        rows = self._rows_of(self._losses)
        self._losses += 1
        tokens = result[1] if len(result) == 3 else None
        is_summed = is_per_token and tokens is not None
        if self._kind == "sum" and not is_summed:
            if tokens is None:  # Megatron divides it by the number of micro-batches.
                return result[0] * (self._loaded_size / self._size), *result[1:]
            self._is_unproven = True
            return result
        if self._kind == "sample_mean" or (self._kind in DECLARED_KINDS and is_summed):
            return result
        if not _has_rows(output, self._size):
            self._is_unproven = True
            return result
        if rows and self._kind == "token_mean":
            self._is_unproven |= rows.mask is None or self._has_cp
        elif rows:
            self._check(result[0], tokens, output, rows.mask, is_summed=is_summed)
        if not (is_summed or self._has_cp or self._size == self._loaded_size):
            weights = self._weights(rows, output.device).view(-1, *[1] * (output.dim() - 1))
            output.register_hook(lambda gradient: (gradient * weights).to(gradient.dtype))
        return result

    def _check(
        self,
        loss: torch.Tensor,
        tokens: Any,
        output: torch.Tensor,
        mask: torch.Tensor | None,
        *,
        is_summed: bool,
    ) -> None:
        """The loss's derivative by each of the model's losses must be the mask."""
        is_the_models = self._last_chunk is None or (self._output and self._output() is output)
        if not is_the_models or loss.numel() != 1 or not _is_made_only_of(loss, output):
            self._is_unproven = True
            return
        found = torch.autograd.grad(loss, output, retain_graph=True)[0].float()
        if self._has_cp:  # A rank has only its part of each row.
            self._masks_under_cp = not is_summed and mask is not None
            mask = found != 0 if is_summed else None
        if mask is not None and mask.shape != output.shape:
            self._is_unproven = True
            return
        expected = torch.ones_like(found) if mask is None else mask.to(found, non_blocking=True)
        count = expected.sum()
        if tokens is None:
            found = found * count
        else:
            self._is_unproven = (count != tokens).any() | self._is_unproven
        tolerance = 4 * max(torch.finfo(output.dtype).eps, torch.finfo(torch.float32).eps)
        self._is_unproven = ~torch.isclose(found, expected, tolerance, 0).all() | self._is_unproven

    def _weights(self, rows: LoadedRows | None, device: torch.device) -> torch.Tensor:
        weights = torch.ones(self._size, device=device)
        if rows and rows.mask is not None and rows.tokens is not None:
            own_tokens = tokens_by_row(rows.mask, self._size)
            weights.copy_(own_tokens / rows.tokens * (self._loaded_size / self._size), non_blocking=True)
        if parallel_state.get_tensor_model_parallel_world_size() > 1:  # Only its first rank may have data.
            source = parallel_state.get_tensor_model_parallel_src_rank()
            distributed.broadcast(weights, source, parallel_state.get_tensor_model_parallel_group())
        return weights


def _has_rows(output: Any, rows: int) -> bool:
    is_in_graph = isinstance(output, torch.Tensor) and output.requires_grad
    return is_in_graph and output.dim() > 0 and len(output) == rows


def _is_made_only_of(loss: torch.Tensor, output: torch.Tensor) -> bool:
    """False also for a custom autograd function between the two, whose backward may not run twice."""
    pending: list[Any] = [loss.grad_fn]
    seen = {output.grad_fn}
    while pending:
        node = pending.pop()
        if node not in seen:
            if node is None or isinstance(node, BackwardCFunction) or not node.next_functions:
                return False
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions if earlier is not None]
    return True
