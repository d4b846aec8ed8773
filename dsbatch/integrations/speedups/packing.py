"""Running right-padded rows as one row without padding."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from dsbatch.data.masked_targets import IGNORED
from dsbatch.integrations.speedups import fused_head
from dsbatch.integrations.speedups.findings import CannotPack, adapts_each_token_alone, runs_users_code
from dsbatch.integrations.speedups.packed_attention import IMPLEMENTATIONS, PackedAttention
from dsbatch.overrides import override

_KNOWN_INPUTS = {"input_ids", "attention_mask", "labels", "num_items_in_batch", "use_cache", fused_head.FLAG}
_OTHER_OUTPUTS = "output_hidden_states", "output_attentions", "output_router_logits"


class Packing:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._attention = PackedAttention()

    def obstacle(self) -> str | None:
        config = self._model.config
        if config._attn_implementation not in IMPLEMENTATIONS:
            return f"{config._attn_implementation} attention is not known to take a pack"
        if any(getattr(config, name, False) for name in _OTHER_OUTPUTS):
            return "the model returns values for each position"
        if not adapts_each_token_alone(self._model):
            return "the adapter is not a plain LoRA, and may read a whole row"
        if runs_users_code(self._model.modules()):
            return "the model runs code of your own, which may expect padded rows"
        return None

    def install(self, undo: ExitStack, *, is_probing: bool = False) -> None:
        """For forward and backward. Calls outside `packed` run as they did."""
        self._attention.install(undo, self._model.config._attn_implementation)
        override(undo, self._attention, is_probing=is_probing)

    @contextmanager
    def packed(self, inputs: Mapping[str, Any], tokens: float = 0) -> Iterator[dict[str, Any]]:
        """The model's arguments for one packed call. `tokens` is as for `lengths_to_pack`."""
        self._attention.lengths = lengths_to_pack(inputs, tokens)
        mask = inputs["attention_mask"]
        places = mask.flatten().nonzero().flatten()
        positions = (places % mask.shape[1])[None]
        try:
            yield {
                **inputs,
                "input_ids": inputs["input_ids"].flatten()[places][None],
                # No sample's last position may predict the next sample's first token.
                "labels": inputs["labels"].flatten()[places][None].masked_fill(positions == 0, IGNORED),
                "position_ids": positions,
                # Given a mask, transformers does not look for packs itself, which is quadratic in the pack.
                "attention_mask": torch.ones_like(positions),
                "use_cache": False,
            }
        finally:
            self._attention.lengths = ()


def lengths_to_pack(inputs: Mapping[str, Any], tokens: float = 0) -> list[int]:
    """The length of each row without its padding. It raises `CannotPack`, and waits for the device.

    `tokens` is the size that memory has been planned and the model probed for, or 0 if that is unknown.
    """
    if others := {name for name, value in inputs.items() if value is not None} - _KNOWN_INPUTS:
        raise CannotPack(f"the batches have {min(others)}")
    mask, labels = inputs.get("attention_mask"), inputs["labels"]
    if not isinstance(mask, torch.Tensor) or mask.shape != labels.shape or inputs.get("input_ids") is None:
        raise CannotPack("the batches have no input_ids with an attention_mask")
    lengths = mask.count_nonzero(dim=1)
    is_real = torch.arange(mask.shape[1], device=mask.device) < lengths[:, None]
    is_odd = (mask != is_real) | (~is_real & (labels != IGNORED))
    listed: list[int] = (lengths * ~is_odd.any(dim=1)).tolist()
    if not all(listed):
        raise CannotPack("the padding is on the left, or has labels")
    if tokens and sum(listed) != tokens:
        raise CannotPack("the samples' lengths are not their numbers of tokens")
    return listed
