"""Dropout turned off, in all its forms, with the rest of a model left in training mode."""

from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

# For each function, the position and the keyword of its dropout rate.
_RATES = {"scaled_dot_product_attention": (4, "dropout_p"), "multi_head_attention_forward": (10, "dropout_p")}


class WithoutDropout(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if "dropout" in name and name != "native_dropout":
            return args[0] if args else kwargs["input"]
        if name in _RATES:
            position, key = _RATES[name]
            if len(args) > position:
                args = (*args[:position], 0.0, *args[position + 1 :])
            else:
                kwargs[key] = 0.0
        return func(*args, **kwargs)


def zero_rates(model: nn.Module) -> None:
    """Set the modules' dropout rates to 0, for the cases that `WithoutDropout` misses.

    Those are modules that draw their masks by other calls, and modules that are recomputed during backward.
    """
    for module in model.modules():
        kind = type(module).__name__
        is_dropout = any(word in kind for word in ("Dropout", "StochasticDepth", "DropPath"))
        names = ("p", "drop_prob") if is_dropout else ("dropout", "attention_dropout")
        for name in names:
            if isinstance(getattr(module, name, None), float):
                setattr(module, name, 0.0)
