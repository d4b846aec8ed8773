"""TRL's fused head, which returns a value for each next token in place of the logits."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from dsbatch.integrations.speedups.findings import own_forward

FLAG = "fused_lm_head"


def has_fused_head(model: Any) -> bool:
    """TRL replaces the model's `forward`, and gives that the name and the module of the original."""
    function = getattr(own_forward(model), "__func__", None)
    is_trls = getattr(function, "__globals__", {}).get("__name__", "").startswith("trl.")
    return is_trls and FLAG in (function.__kwdefaults__ or ())  # type: ignore[union-attr]


def in_padded_rows(outputs: Any, mask: torch.Tensor) -> Any:
    """A pack's outputs as the rows with that attention mask would give them. TRL has 0 where no label is."""
    places = mask.flatten().nonzero().flatten()[:-1]
    for name, values in list(outputs.items()):
        if isinstance(values, torch.Tensor) and values.dim():
            rows = values.new_zeros(mask.numel()).index_copy(0, places, values[0])
            outputs[name] = rows.view(mask.shape)[:, :-1]
    return outputs


def hidden_states(call: Callable[..., Any], model: Any, inputs: Mapping[str, Any]) -> torch.Tensor:
    """What the head gets, by token. Its results would round differently in a pack, as its tiles differ."""
    seen = []
    with model.base_model.register_forward_hook(lambda *given: seen.append(given[-1].last_hidden_state)):
        call(**inputs, **{FLAG: True})
    return torch.cat(seen).flatten(0, 1)
