"""The engine's forward pass with the chunked loss and packing, and the probes that prove both for a model."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from dsbatch.integrations.speedups import fused_head
from dsbatch.integrations.speedups.chunked_loss import ChunkedLoss
from dsbatch.integrations.speedups.findings import CannotChunk, CannotPack
from dsbatch.integrations.speedups.packing import Packing, lengths_to_pack
from dsbatch.overrides import override
from dsbatch.policy.speedups import CHUNKED_LOSS, PACKING, Speedups

_PROBE_LENGTH = 16
_PROBE_WORDS = 256
"""Special tokens, such as that for an image, usually come later in the vocabulary."""
_PROBE_TOLERANCE = 1e-3
_OPTIONS_OF_THE_LOSS = "shift_labels", "logits_to_keep"


class ModelCalls:
    def __init__(self, engine: Any, model: Any) -> None:
        """`engine` is the module that the loop calls, and `model` the one inside it."""
        self._engine = engine
        self._model = getattr(model, "get_base_model", lambda: model)()
        self.loss = ChunkedLoss(model)
        self.has_fused_head = self.loss.has_head and fused_head.has_fused_head(self._model)
        self._packing = Packing(model)
        self._unfit: dict[str, str] = {}
        """Why a call on this rank could not have had a speed-up, by its name."""
        self._has_seen_padding = False
        self.pack_tokens = 0.0
        """Those that the running micro-batch is expected to have, or 0."""

    def obstacles(self) -> dict[str, str | None]:
        cause = self.loss.obstacle() or self._unfit.get(CHUNKED_LOSS)
        if cause and not self.has_fused_head:
            return {CHUNKED_LOSS: cause, PACKING: cause}
        return {CHUNKED_LOSS: cause, PACKING: self._packing.obstacle() or self._unfit.get(PACKING)}

    def install(self, undo: ExitStack, speedups: Speedups) -> None:
        """For a step's passes. Code that calls the model without the engine gets what it always got."""
        if speedups.packs:
            self._packing.install(undo)
        override(undo, self._engine, forward=partial(self._forward, self._engine.forward, speedups))

    @torch.no_grad()
    def probe_loss(self) -> None:
        """Learn what the model does to its logits. Raises unless the chunked loss is then the model's own."""
        inputs = self._probe_inputs(2 * _PROBE_LENGTH)
        expected = self._engine(**inputs).loss
        self._chunked(self._engine, inputs)
        self.loss.tail = self.loss.seen_tail
        if not torch.isclose(self._chunked(self._engine, inputs)[0].loss, expected, rtol=_PROBE_TOLERANCE):
            raise CannotChunk("the model's loss is not the cross-entropy of its head")

    @torch.no_grad()
    def probe_packing(self, tokens: int) -> None:
        """Rows of one length have the same matrix products packed or not, and so must give the same bits.

        Some models scale attention by the place in the row, which only a pack of the full size shows.
        """
        inputs = self._probe_inputs(tokens)
        expected = self._values_by_token(inputs)
        with ExitStack() as undo:
            self._packing.install(undo, is_probing=True)
            found = self._values_by_token(undo.enter_context(self._packing.packed(inputs)))
        if not torch.equal(found, expected):
            raise CannotPack("the model gives a sample other values inside a pack")

    def _forward(self, stock: Callable[..., Any], speedups: Speedups, /, *args: Any, **inputs: Any) -> Any:
        if not torch.is_grad_enabled():
            return stock(*args, **inputs)
        self._check_call(speedups, args, inputs)
        if not speedups.chunks_loss and not speedups.packs:
            return stock(*args, **inputs)
        with ExitStack() as undo:
            given = inputs
            if speedups.packs:
                given = undo.enter_context(self._packing.packed(inputs, self.pack_tokens))
            if self.has_fused_head:
                return fused_head.in_padded_rows(stock(**given), inputs["attention_mask"])
            outputs, _ = self._chunked(stock, given, inputs["labels"].shape)
        if self.loss.seen_tail != self.loss.tail:
            raise CannotChunk("the model scales its logits differently from one call to the next")
        return outputs

    def _check_call(self, speedups: Speedups, args: tuple[Any, ...], inputs: Mapping[str, Any]) -> None:
        """Note what such a call rules out, and raise if that is on."""
        cause = _why_not_own_loss(args, inputs)
        if self.has_fused_head and not inputs.get(fused_head.FLAG):
            cause = "the trainer asks for the logits"
        if cause:
            finding = CannotPack(cause) if self.has_fused_head else CannotChunk(cause)
            self._unfit[finding.speedup] = cause
            if speedups.chunks_loss or speedups.packs:
                raise finding
        elif not self._has_seen_padding:
            self._has_seen_padding = True
            try:
                lengths_to_pack(inputs)
            except CannotPack as unfit:
                self._unfit[PACKING] = str(unfit)

    def _values_by_token(self, inputs: Mapping[str, Any]) -> Any:
        if self.has_fused_head:
            return fused_head.hidden_states(self._engine, self._model, inputs)
        return self._chunked(self._engine, inputs)[1]

    def _chunked(
        self, model: Callable[..., Any], inputs: Mapping[str, Any], shape: torch.Size | None = None
    ) -> tuple[Any, Any]:
        """The model's outputs, and the log-probabilities of the labels."""
        with self.loss.calling(inputs["labels"], shape or inputs["labels"].shape):
            return model(**inputs), self.loss.log_probabilities

    def _probe_inputs(self, tokens: int) -> dict[str, Any]:
        shape = max(2, -(-tokens // _PROBE_LENGTH)), _PROBE_LENGTH
        words = min(self.loss.classes, _PROBE_WORDS)
        ids = torch.randint(words, shape, generator=torch.Generator().manual_seed(0), device="cpu")
        ids = ids.to(self._engine.device)
        return {"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}


def _why_not_own_loss(args: tuple[Any, ...], inputs: Mapping[str, Any]) -> str | None:
    labels = inputs.get("labels")
    if args or not isinstance(labels, torch.Tensor) or labels.dim() != 2:
        return "the model is not given its labels by name, to compute the loss itself"
    if option := next((name for name in _OPTIONS_OF_THE_LOSS if name in inputs), None):
        return f"the model is called with {option}"
    return None
