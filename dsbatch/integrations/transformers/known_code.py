"""What dsbatch knows of a Trainer from its code and settings, where an autograd graph cannot show it."""

import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any
from unittest.mock import patch

import transformers
from torch import nn
from transformers.trainer_pt_utils import LabelSmoother

from dsbatch.data.masked_targets import IGNORED
from dsbatch.models.batch_norm import has_batch_norm
from dsbatch.monitor.batch_dependence import model_obstacle
from dsbatch.monitor.loss.graph import declare
from dsbatch.monitor.user_state import is_users

_DPO_MEANS = {
    *("sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard"),
    *("apo_zero", "apo_down", "discopop", "udpo"),
}
"""The values of `loss_type` that are means over the pairs. "sft" and "aot" are not."""
_TESTED_OF_TRL = {
    *("BaseTrainer", "_BaseTrainer", "SFTTrainer", "DPOTrainer", "RewardTrainer"),
    *("KTOTrainer", "ORPOTrainer", "GRPOTrainer"),
}
_GRPO_KINDS = {
    **dict.fromkeys(("grpo", "sapo", "dr_grpo", "luspo"), "sample_mean"),
    **dict.fromkeys(("dapo", "cispo", "vespo"), "sum"),
}
"""By `loss_type`. "bnpo" is a mean over a micro-batch's tokens, which no labels count."""
_SFT_SUMS = {"nll", "chunked_nll", "dft"}
_LIGER_FUNCTIONS = {
    "liger_kernel.ops.fused_linear_cross_entropy": "LigerFusedLinearCrossEntropyFunction",
    "liger_kernel.ops.cross_entropy": "LigerCrossEntropyFunction",
}
_Arguments = Mapping[str, Any]


def trainer_obstacle(trainer: Any, model: nn.Module) -> str | None:
    """Why no other grouping keeps the gradient, as a clause."""
    if has_batch_norm(model.modules()):
        return "BatchNorm takes its statistics from a micro-batch"
    if getattr(trainer, "aux_loss_enabled", False):
        return "the router's auxiliary loss balances the experts over a micro-batch"
    if _trl_class(trainer, "DPOTrainer") and (others := _dpo_losses(trainer) - _DPO_MEANS):
        return f'the "{min(others)}" loss is not known to be a mean over the preference pairs'
    if _trl_class(trainer, "KTOTrainer"):
        return "KTO's loss compares each sample with a KL term of its whole micro-batch"
    if _trl_class(trainer, "ORPOTrainer"):
        return "ORPO's loss adds a mean over a micro-batch's chosen tokens to one over its pairs"
    if is_grpo(trainer) and not _grpo_kind(trainer):
        return "these settings of GRPO's loss take a mean or a quantile over all of a micro-batch's tokens"
    return model_obstacle(model)


def trl_trainers(trainer: Any) -> list[str]:
    """The names of TRL's trainers that this one is or derives from."""
    kinds = (kind for kind in type(trainer).__mro__ if issubclass(kind, transformers.Trainer))
    return [kind.__name__ for kind in kinds if kind.__module__.partition(".")[0] == "trl"]


def untested_trainer(trainer: Any) -> str | None:
    """Why no step of this trainer may run twice, or in other micro-batches, as a clause."""
    name = next((name for name in trl_trainers(trainer) if name not in _TESTED_OF_TRL), None)
    return name and f"dsbatch has not been tested with what TRL's {name} does in a step"


def is_grpo(trainer: Any) -> bool:
    return bool(_trl_class(trainer, "GRPOTrainer")) and not untested_trainer(trainer)


def is_causal(model: nn.Module) -> bool:
    """True for a language model of transformers' in which no position sees a later one."""
    model = getattr(model, "get_base_model", lambda: model)()
    if not isinstance(model, transformers.PreTrainedModel) or not model.can_generate():
        return False
    decoder = model.get_decoder()  # A vision-language model's image tower is not causal, and sees no padding.
    if model.config.is_encoder_decoder or not isinstance(decoder, nn.Module):
        return False
    return all(getattr(each, "is_causal", True) for each in decoder.modules())


class KnownLosses:
    """Declares the losses of TRL, Liger and the label smoother at the place where they are computed.

    What a subclass then does with such a loss is read from the graph as usual.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.items: Any = None
        """The `num_items_in_batch` that the Trainer passes in the running micro-batch."""

    def install(self, undo: ExitStack) -> None:
        trainer = self._trainer
        if type(trainer.label_smoother) is LabelSmoother and trainer.label_smoother.ignore_index == IGNORED:
            _declare_results(undo, LabelSmoother, "__call__", self._kind_by_items)
        if (sft := _trl_class(trainer, "SFTTrainer")) and _has_trls_own_sft_loss(trainer):
            _declare_results(undo, sft, "compute_loss", self._kind_by_items)
        dpo = _trl_class(trainer, "DPOTrainer")
        if dpo and _dpo_losses(trainer) <= _DPO_MEANS and not _overrides_a_part_of_the_loss(trainer, dpo):
            _declare_results(undo, dpo, "compute_loss", lambda _: "sample_mean")
        if reward := _trl_class(trainer, "RewardTrainer"):
            _declare_results(undo, reward, "compute_loss", lambda _: "sample_mean")
        grpo = _trl_class(trainer, "GRPOTrainer")
        if grpo and _grpo_kind(trainer) and not _overrides_a_part_of_the_loss(trainer, grpo):
            _declare_results(undo, grpo, "compute_loss", lambda _: _grpo_kind(trainer))
        for module, name in _LIGER_FUNCTIONS.items():
            function = getattr(sys.modules.get(module), name, None)
            if function and not function.__subclasses__():  # A subclass would inherit the replaced method.
                _declare_results(undo, function, "apply", _kind_of_liger)

    def _kind_by_items(self, arguments: _Arguments) -> str | None:
        items = arguments.get("num_items_in_batch")
        if items is None:
            return "token_mean"
        return "sum" if items is self.items else None


def _declare_results(
    undo: ExitStack, owner: Any, name: str, kind_of: Callable[[_Arguments], str | None]
) -> None:
    """Until `undo` is unwound, that method declares its loss to be of the kind that its arguments imply."""
    stock = getattr(owner, name)
    signature = inspect.signature(stock if name != "apply" else partial(owner.forward, None))

    @wraps(stock)
    def call(*args: Any, **kwargs: Any) -> Any:
        result = stock(*args, **kwargs)
        arguments = signature.bind(*args, **kwargs)
        arguments.apply_defaults()
        if kind := kind_of(arguments.arguments):
            declare(result[0] if isinstance(result, tuple) else result, kind)
        return result

    undo.enter_context(patch.object(owner, name, call))


def _kind_of_liger(arguments: _Arguments) -> str | None:
    if arguments.get("reduction") == "sum":
        return "sum"
    class_weights = arguments.get("ce_weight" if "ce_weight" in arguments else "weight")
    is_plain = class_weights is None and arguments.get("ignore_index") == IGNORED
    return "token_mean" if is_plain and arguments.get("reduction") == "mean" else None


def _trl_class(trainer: Any, name: str) -> type | None:
    kinds = (kind for kind in type(trainer).__mro__ if kind.__module__.startswith("trl."))
    return next((kind for kind in kinds if kind.__name__ == name), None)


def _grpo_kind(trainer: Any) -> str | None:
    mixes_tokens = getattr(trainer, "top_entropy_quantile", 1) < 1 or getattr(
        trainer, "_entropy_bonus_enabled", False
    )
    return None if mixes_tokens else _GRPO_KINDS.get(trainer.loss_type)


def _dpo_losses(trainer: Any) -> set[str]:
    names = getattr(trainer, "loss_types", None) or getattr(trainer, "loss_type", None) or ["unknown"]
    found = {names} if isinstance(names, str) else set(names)
    if getattr(trainer.args, "rpo_alpha", None):
        found.add("sft")
    if "bco_pair" in found and hasattr(trainer, "running"):
        found.add("bco_pair with a running mean")  # As in TRL 0.24.
    return found


def _overrides_a_part_of_the_loss(trainer: Any, own: type) -> bool:
    """TRL's `compute_loss` may call these, and a subclass's version is not known."""
    names = (
        "_compute_loss",
        "_compute_loss_liger",
        "_get_per_token_logps_and_entropies",
        "get_batch_loss_metrics",
        "dpo_loss",
        "concatenated_forward",
    )
    return any(
        getattr(getattr(trainer, name), "__func__", None) is not getattr(own, name)
        for name in names
        if hasattr(own, name)
    )


def _has_trls_own_sft_loss(trainer: Any) -> bool:
    function = trainer.compute_loss_func
    if function is not None and not getattr(function, "__module__", "").startswith("trl."):
        return False
    if getattr(trainer.args, "loss_type", "nll") not in _SFT_SUMS or getattr(
        trainer, "aux_loss_enabled", False
    ):
        return False
    # Without its fused head, TRL takes the model's own loss.
    model = getattr(trainer.model, "get_base_model", lambda: trainer.model)()
    has_fused_head = hasattr(sys.modules.get("trl.trainer.utils"), "add_fused_lm_head")
    return has_fused_head or not is_users(type(model).__module__)
