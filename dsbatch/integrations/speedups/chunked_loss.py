"""A causal language model's loss, with logits only at the labels and only for a chunk of those at a time."""

import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from dsbatch.data.masked_targets import IGNORED
from dsbatch.integrations.speedups.absent_logits import AbsentLogits, Tail
from dsbatch.integrations.speedups.findings import (
    CannotChunk,
    adapts_each_token_alone,
    own_forward,
    runs_users_code,
)
from dsbatch.monitor.loss.graph import ChunkedClasses
from dsbatch.overrides import override

_LEAST_CHUNK_LOGITS = 2**20
_OWN_LOSS = "the model computes its loss in its own way"
_Gradients = tuple[torch.Tensor | None, ...]


class ChunkedLoss:
    def __init__(self, model: Any) -> None:
        self._outermost = model
        self._model = getattr(model, "get_base_model", lambda: model)()
        self._head: Any = _causal_head(self._model)
        self.tail: Tail = ()
        self.seen_tail: Tail = ()
        """What the model did to its logits in the last call. The loss is right only if that is `tail`."""
        self.log_probabilities: torch.Tensor | None = None
        """Those of the labels, inside `calling`."""

    @property
    def has_head(self) -> bool:
        """True for one of transformers' causal language models."""
        return self._head is not None

    @property
    def classes(self) -> int:
        """An adapter's `out_features` can be those of the embedding that it is tied to."""
        if type(self._head) is nn.Linear:
            return int(self._head.out_features)
        return int(self._model.config.get_text_config().vocab_size)

    @property
    def head_bytes(self) -> int:
        return 4 * self.classes * int(self._head.in_features) if type(self._head) is nn.Linear else 0

    @property
    def chunk_bytes(self) -> float:
        """The head's gradient in fp32 and in half precision, and three copies of a chunk's logits."""
        if not self.head_bytes:
            return math.inf
        rows = _chunk_rows(self.classes, self._head.in_features)
        return 3 * self.head_bytes // 2 + 12 * rows * self.classes

    def obstacle(self) -> str | None:
        model, head = self._model, self._head
        if not self.has_head:
            return "the model is not one of transformers' causal language models"
        is_replaced = getattr(own_forward(model), "__func__", None) is not type(model).forward
        if is_replaced or not type(model).forward.__module__.startswith("transformers."):
            return "the model's forward is replaced, as it is for a fused loss"
        has_adapter = type(head).__module__.startswith("peft.") and adapts_each_token_alone(self._outermost)
        if not (type(head) is nn.Linear or has_adapter) or "forward" in vars(head):
            return "the head is neither a linear layer nor one with a plain LoRA"
        if runs_users_code([self._outermost, model, *head.modules()]):
            return "a hook of your own may read the logits"
        from transformers.loss.loss_utils import ForCausalLMLoss

        return None if model.loss_function is ForCausalLMLoss else _OWN_LOSS

    @contextmanager
    def calling(self, labels: torch.Tensor, shape: torch.Size) -> Iterator[None]:
        """For one call of the model with these `labels`. It returns absent logits for rows of `shape`."""
        head = self._head
        shifted = functional.pad(labels[:, 1:], (0, 1), value=IGNORED).flatten()
        places = (shifted != IGNORED).nonzero().flatten()
        chunked = ChunkedClasses(shifted[places], self.classes)
        losses = 0
        head_forward = head.forward

        def project(hidden: torch.Tensor) -> torch.Tensor:
            if hidden.shape[:-1] != labels.shape or self.log_probabilities is not None:
                raise CannotChunk(_OWN_LOSS)
            selected = hidden.flatten(0, 1).index_select(0, places)
            if type(head) is not nn.Linear:  # ZeRO 3 would gather an adapter's weights again for each chunk.
                scores = torch.log_softmax(_after(self.tail, head_forward(selected)), -1, dtype=torch.float32)
                if scores.shape[-1] != self.classes:
                    raise CannotChunk("the head's size is not the config's vocab_size")
                return scores.gather(1, chunked.targets[:, None])
            kind = hidden.device.type
            dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else head.weight.dtype
            inputs = selected, head.weight, head.bias
            cast = (None if tensor is None else tensor.to(dtype) for tensor in inputs)
            with torch.autocast(kind, enabled=False):
                result: torch.Tensor = _LogProbabilities.apply(
                    *cast, chunked, self.tail, torch.is_grad_enabled()
                )
            return result

        def withhold(_: nn.Module, inputs: Any, output: torch.Tensor) -> torch.Tensor:
            """It follows ZeRO 3's hooks, through whose output backward must go."""
            self.log_probabilities = output
            return AbsentLogits.like(inputs[0], (*shape, self.classes))

        def loss_function(logits: Any, labels: Any, vocab_size: int, **options: Any) -> torch.Tensor:
            nonlocal losses
            losses += 1
            is_usual = labels is given_labels and options.get("ignore_index", IGNORED) == IGNORED
            if not is_usual or not isinstance(logits, AbsentLogits) or self.log_probabilities is None:
                raise CannotChunk(_OWN_LOSS)
            self.seen_tail = logits.tail
            items = options.get("num_items_in_batch")
            columns = torch.zeros_like(chunked.targets)
            reduction = "mean" if items is None else "sum"
            loss = functional.nll_loss(self.log_probabilities, columns, reduction=reduction)
            chunked.mark(loss)
            return (
                loss if items is None else loss / (items.to(loss.device) if torch.is_tensor(items) else items)
            )

        given_labels = labels
        with ExitStack() as undo:
            override(undo, self, log_probabilities=None)
            override(undo, head, forward=project)
            override(undo, self._model, _loss_function=loss_function)
            undo.callback(head.register_forward_hook(withhold).remove)
            yield
        if losses != 1:
            raise CannotChunk(_OWN_LOSS)


def _causal_head(model: Any) -> nn.Module | None:
    if "transformers" not in sys.modules:
        return None
    from dsbatch.integrations.transformers.known_code import is_causal

    return model.get_output_embeddings() if is_causal(model) else None


class _LogProbabilities(torch.autograd.Function):
    """The log-probability of each target, as a column.

    The gradients are taken in forward, so that no logits are kept or computed twice. That needs one factor
    for all targets, and fp16 would underflow without the loss scale. In both cases backward computes them.
    """

    @staticmethod
    def forward(
        context: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        chunked: ChunkedClasses,
        tail: Tail,
        has_backward: bool,
    ) -> torch.Tensor:
        context.save_for_backward(hidden, weight, bias)
        context.chunked = chunked
        context.tail = tail
        is_early = has_backward and hidden.dtype is not torch.float16
        needed = context.needs_input_grad[:3] if is_early else (False,) * 3
        result, gradients = _in_chunks(hidden, weight, bias, chunked.targets, tail, needed)
        context.gradients = gradients if is_early else None
        return result

    @staticmethod
    def backward(context: Any, slopes: torch.Tensor) -> _Gradients:
        if torch.is_grad_enabled():
            raise CannotChunk("your code takes a second derivative of the loss")
        gradients, context.gradients = context.gradients, None
        if gradients is None or context.chunked.has_row_factors:
            del gradients
            hidden, weight, bias = context.saved_tensors
            needed = context.needs_input_grad[:3]
            _, gradients = _in_chunks(
                hidden, weight, bias, context.chunked.targets, context.tail, needed, -slopes
            )
        else:
            factor = -slopes[:1].sum()
            gradients = [None if gradient is None else gradient.mul_(factor) for gradient in gradients]
        return *gradients, None, None, None


def _after(tail: Tail, logits: torch.Tensor) -> torch.Tensor:
    for function, numbers in tail:
        logits = function(logits, *numbers)
    return logits


def _chunk_rows(classes: int, width: int) -> int:
    """A chunk's logits then take about as much memory as the head's gradient."""
    return max(1, width // 2, _LEAST_CHUNK_LOGITS // classes)


def _in_chunks(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    targets: torch.Tensor,
    tail: Tail,
    needed: tuple[bool, ...],
    factors: torch.Tensor | None = None,
) -> tuple[torch.Tensor, _Gradients]:
    """The log-probabilities, and the `needed` gradients of the sum of the cross-entropies times `factors`."""
    chunk_rows = _chunk_rows(*weight.shape)
    sum_type = torch.float32 if len(hidden) > chunk_rows else weight.dtype
    result = hidden.new_empty(len(hidden), 1, dtype=torch.float32)
    of_hidden = torch.empty_like(hidden) if needed[0] else None
    of_weight = weight.new_zeros(weight.shape, dtype=sum_type) if needed[1] else None
    of_bias = weight.new_zeros(len(weight), dtype=torch.float32) if needed[2] else None
    for start in range(0, len(hidden), chunk_rows):
        rows = slice(start, start + chunk_rows)
        columns = targets[rows, None]
        logits = hidden[rows] @ weight.T if bias is None else torch.addmm(bias, hidden[rows], weight.T)
        with torch.enable_grad():
            shaped = _after(tail, logits.requires_grad_(bool(tail)))
        scores = torch.log_softmax(shaped, -1, dtype=torch.float32)
        result[rows] = scores.gather(1, columns)
        if not any(needed):
            continue
        slope = scores.exp_().scatter_add_(1, columns, scores.new_full(columns.shape, -1))
        slope = (slope if factors is None else slope.mul_(factors[rows])).to(shaped.dtype)
        if shaped is not logits:
            [slope] = torch.autograd.grad(shaped, logits, slope)
        if of_hidden is not None:
            of_hidden[rows] = slope @ weight
        if of_weight is not None and of_weight.dtype is slope.dtype:
            of_weight.addmm_(slope.T, hidden[rows])
        elif of_weight is not None:
            of_weight += slope.T @ hidden[rows]
        if of_bias is not None:
            of_bias += slope.sum(0, dtype=torch.float32)
        del logits, shaped, scores, slope
    return result, (of_hidden, of_weight, of_bias)
