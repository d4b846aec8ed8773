"""What rules a speed-up out."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from dsbatch.monitor.oom import NeedsOwnCheckpointing, Unproven
from dsbatch.monitor.user_state import is_users
from dsbatch.policy.speedups import CHECKPOINTING, CHUNKED_LOSS, PACKING


class Unfit(Unproven):
    """The job would not learn the same with a speed-up. The message is a clause."""

    speedup: str


class CannotCheckpoint(Unfit, NeedsOwnCheckpointing):
    speedup = CHECKPOINTING


class CannotChunk(Unfit):
    speedup = CHUNKED_LOSS


class CannotPack(Unfit):
    speedup = PACKING


def own_forward(model: nn.Module) -> Any:
    """The model's `forward`, without the autocast that accelerate puts around it."""
    return vars(model).get("_original_forward", model.forward)


def runs_users_code(modules: Iterable[nn.Module]) -> bool:
    """True if any has a class, a `forward` or a forward hook of the user's, which may notice a speed-up."""
    for module in modules:
        hooks = *module._forward_pre_hooks.values(), *module._forward_hooks.values()
        if any(map(_is_users_code, (type(module), module.forward, *hooks))):
            return True
    return False


def adapts_each_token_alone(model: nn.Module) -> bool:
    """True for LoRA and DoRA. Other variants may read a whole row or batch, which no probe would show."""
    if any(config.peft_type != "LORA" for config in getattr(model, "peft_config", {}).values()):
        return False
    variants = (
        variant for module in model.modules() for variant in vars(module).get("lora_variant", {}).values()
    )
    return all(type(variant).__name__.startswith("Dora") for variant in variants)


def has_users_gradient_hooks(model: nn.Module) -> bool:
    by_weight = (weight._post_accumulate_grad_hooks or {} for weight in model.parameters())
    return any(_is_users_code(hook) for hooks in by_weight for hook in hooks.values())


def _is_users_code(code: object) -> bool:
    """A `partial` counts as the function inside it."""
    return is_users(getattr(getattr(code, "func", code), "__module__", None))
