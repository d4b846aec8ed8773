"""Keeping attention inside each sample of a pack.

transformers looks up a model's mask function and its attention function by name. Both are wrapped: the first
builds each sample's own mask, and the second calls a kernel for variable lengths. Where there is none for
the layer, it runs the model's own attention on each sample.
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from dsbatch.integrations.speedups import varlen_kernel
from dsbatch.integrations.speedups.findings import CannotPack

_FLASH = "flash_attention_2", "flash_attention_3"
IMPLEMENTATIONS = "sdpa", "eager", *_FLASH


@dataclass(frozen=True)
class _PackedMasks:
    """It goes to the layers in place of the mask, and so is at hand when a layer is recomputed."""

    is_unchanging = True

    lengths: Sequence[int]
    masks: list[torch.Tensor | None]
    bounds: torch.Tensor


class PackedAttention:
    def __init__(self) -> None:
        self.lengths: Sequence[int] = ()
        """Those of the samples, during a packed forward pass."""
        self.is_probing = False
        """In a probe each layer runs its own attention, and PyTorch's kernel is tested against that."""
        self._takes_kernel: dict[nn.Module, bool] = {}

    def install(self, undo: ExitStack, implementation: str) -> None:
        """For forward and backward. A forward pass with no `lengths` runs as it did."""
        from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
        from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

        attention = partial(self._attention, implementation, ALL_ATTENTION_FUNCTIONS.get(implementation))
        masks = partial(self._masks, ALL_MASK_ATTENTION_FUNCTIONS[implementation])
        undo.enter_context(patch.dict(ALL_ATTENTION_FUNCTIONS._local_mapping, {implementation: attention}))
        undo.enter_context(patch.dict(ALL_MASK_ATTENTION_FUNCTIONS._local_mapping, {implementation: masks}))

    def _masks(self, build: Callable[..., Any], **options: Any) -> Any:
        if not (lengths := self.lengths):
            return build(**options)
        alone = options | {"attention_mask": None}
        masks = [build(**alone | {"q_length": length, "kv_length": length}) for length in lengths]
        return _PackedMasks(
            lengths, masks, varlen_kernel.bounds_of(lengths, options["attention_mask"].device)
        )

    def _attention(
        self,
        implementation: str,
        own: Callable[..., Any] | None,
        /,
        module: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        attend = own or sys.modules[type(module).__module__].eager_attention_forward
        pack, states = attention_mask, (query, key, value)
        if not isinstance(pack, _PackedMasks):
            if self.lengths:
                raise CannotPack("an attention layer does not take the model's mask")
            return attend(module, *states, attention_mask, *args, **kwargs)
        if implementation in _FLASH:
            kwargs |= dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), pack.bounds)
            kwargs |= dict.fromkeys(("max_length_q", "max_length_k"), max(pack.lengths))
            return attend(module, *states, None, *args, **kwargs)

        def by_sample(
            states: varlen_kernel.States, lengths: Sequence[int], masks: Any = None
        ) -> torch.Tensor:
            # The backward of `split` is one `cat`, where each slice would fill a tensor of the pack's size.
            parts = (state.split(list(lengths), 2) for state in states)
            samples = zip(*parts, masks or [None] * len(lengths), strict=True)
            return torch.cat([attend(module, *sample, *args, **kwargs)[0] for sample in samples], 1)

        has_masks = any(mask is not None for mask in pack.masks)
        is_stock_sdpa = implementation == "sdpa" and str(getattr(own, "__module__", "")).startswith(
            "transformers."
        )
        if is_stock_sdpa and not (has_masks or args or kwargs.get("dropout")):
            scale = kwargs.get("scaling")
            if self.is_probing and module not in self._takes_kernel:
                self._takes_kernel[module] = varlen_kernel.matches(by_sample, states, scale)
            if not self.is_probing and self._takes_kernel.get(module):
                return varlen_kernel.causal_attention(states, pack.bounds, max(pack.lengths), scale), None
        return by_sample(states, pack.lengths, pack.masks), None
