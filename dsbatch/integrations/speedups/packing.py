"""Running right-padded rows as one row without padding, with attention kept inside each sample.

transformers looks up a model's mask function and its attention function by name. Both are wrapped: the first
builds each sample's own mask, and the second runs the model's own attention on each sample. Flash attention
takes all the samples in one call.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any
from unittest.mock import patch

import torch

from dsbatch.data.masked_targets import IGNORED
from dsbatch.integrations.speedups.findings import CannotPack, runs_users_code

_FLASH = "flash_attention_2", "flash_attention_3"
_KNOWN_INPUTS = {"input_ids", "attention_mask", "labels", "num_items_in_batch", "use_cache"}
_OTHER_OUTPUTS = "output_hidden_states", "output_attentions", "output_router_logits"


@dataclass(frozen=True)
class _PackedMasks:
    """It goes to the layers in place of the mask, and so is at hand when a layer is recomputed."""

    is_unchanging = True

    lengths: list[int]
    masks: list[torch.Tensor | None]
    bounds: torch.Tensor
    """Where the samples start and end, on the device."""


class Packing:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._lengths: list[int] | None = None
        """Those of the samples, during a packed forward pass."""

    def obstacle(self) -> str | None:
        config = self._model.config
        if config._attn_implementation not in ("sdpa", "eager", *_FLASH):
            return f"{config._attn_implementation} attention is not known to take a pack"
        if any(getattr(config, name, False) for name in _OTHER_OUTPUTS):
            return "the model returns values for each position"
        if not all(map(_adapts_each_token_alone, getattr(self._model, "peft_config", {}).values())):
            return "the adapter is not a plain LoRA, and may read a whole row"
        if runs_users_code(self._model.modules()):
            return "the model runs code of your own, which may expect padded rows"
        return None

    def install(self, undo: ExitStack) -> None:
        """For forward and backward. Calls outside `packed` run as they did."""
        from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
        from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

        name = self._model.config._attn_implementation
        attention = partial(self._attention, name, ALL_ATTENTION_FUNCTIONS.get(name))
        masks = partial(self._masks, ALL_MASK_ATTENTION_FUNCTIONS[name])
        undo.enter_context(patch.dict(ALL_ATTENTION_FUNCTIONS._local_mapping, {name: attention}))
        undo.enter_context(patch.dict(ALL_MASK_ATTENTION_FUNCTIONS._local_mapping, {name: masks}))

    @contextmanager
    def packed(self, inputs: Mapping[str, Any], tokens: float = 0) -> Iterator[dict[str, Any]]:
        """The model's arguments for one packed call. `tokens` is as for `lengths_to_pack`."""
        self._lengths = lengths_to_pack(inputs, tokens)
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
            self._lengths = None

    def _masks(self, build: Callable[..., Any], **options: Any) -> Any:
        if not (lengths := self._lengths):
            return build(**options)
        bounds = options["attention_mask"].new_tensor([0, *accumulate(lengths)], dtype=torch.int32)
        alone = options | {"attention_mask": None}
        masks = [build(**alone | {"q_length": length, "kv_length": length}) for length in lengths]
        return _PackedMasks(lengths, masks, bounds)

    def _attention(
        self,
        name: str,
        attend: Callable[..., Any] | None,
        /,
        module: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        attend = attend or sys.modules[type(module).__module__].eager_attention_forward
        if not isinstance(attention_mask, _PackedMasks):
            if self._lengths:
                raise CannotPack("an attention layer does not take the model's mask")
            return attend(module, query, key, value, attention_mask, *args, **kwargs)
        lengths = attention_mask.lengths
        if name in _FLASH:
            kwargs |= dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), attention_mask.bounds)
            kwargs |= dict.fromkeys(("max_length_q", "max_length_k"), max(lengths))
            return attend(module, query, key, value, None, *args, **kwargs)
        # The backward of each slice would fill a tensor as large as the pack. That of `split` is one `cat`.
        parts = (tensor.split(lengths, 2) for tensor in (query, key, value))
        samples = zip(*parts, attention_mask.masks, strict=True)
        return torch.cat([attend(module, *sample, *args, **kwargs)[0] for sample in samples], 1), None


def _adapts_each_token_alone(config: Any) -> bool:
    """An activated LoRA starts at a row's last invocation, which no probe with random tokens would show."""
    return config.peft_type == "LORA" and not getattr(config, "alora_invocation_tokens", None)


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
