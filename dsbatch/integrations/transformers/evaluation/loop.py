"""What changes in a Trainer for the length of its `evaluation_loop`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any
from unittest.mock import patch

import torch
import transformers.trainer
from torch import nn
from transformers.trainer_pt_utils import EvalLoopContainer

from dsbatch.data.collating import tensors_in
from dsbatch.device.collectives import RankGroup
from dsbatch.device.memory import make_meter
from dsbatch.integrations.speedups import fused_head
from dsbatch.integrations.transformers.backend import device_of
from dsbatch.integrations.transformers.evaluation.call_rows import CallRows
from dsbatch.integrations.transformers.evaluation.joining import joined_outputs, joined_sequences
from dsbatch.integrations.transformers.evaluation.split_calls import CallGuard, SplitCalls
from dsbatch.integrations.transformers.media import image_token_of
from dsbatch.monitor.user_state import is_users, users_modules
from dsbatch.overrides import override
from dsbatch.policy.budget import Budget

_PILE_FRACTION = 1 / 16
"""Of the budget's headroom, what each pile of predictions, labels or inputs may take on the device."""
_TOLERANCE = 1e-3
_HALF_TOLERANCE = 0.05


class Evaluation:
    """One call of `evaluation_loop`."""

    def __init__(self, trainer: Any, budget: Budget) -> None:
        self._trainer = trainer
        self._device = device_of(trainer)
        self._meter = make_meter(self._device)
        amounts = budget.amounts_at(trainer.state.global_step)
        size_bytes, fraction = amounts[trainer.args.process_index % len(amounts)]
        self._budget = int(
            min(size_bytes + fraction * self._meter.device_bytes, self._meter.reachable_bytes())
        )
        self._calls: dict[tuple[nn.Module, str], SplitCalls] = {}
        self._is_inside_a_call = False

    @property
    def replays(self) -> int:
        return sum(calls.replays for calls in self._calls.values())

    @contextmanager
    def installed(self) -> Iterator[None]:
        trainer = self._trainer
        pile_bytes = _PILE_FRACTION * (self._budget - self._meter.held_bytes())
        with ExitStack() as undo:
            override(undo, trainer, prediction_step=partial(self._prediction_step, trainer.prediction_step))
            undo.enter_context(
                patch.object(transformers.trainer, "EvalLoopContainer", partial(_Predictions, pile_bytes))
            )
            yield

    def _prediction_step(
        self,
        stock: Callable[..., Any],
        model: Any,
        inputs: Any,
        prediction_loss_only: bool,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        trainer = self._trainer
        with ExitStack() as undo:
            if self._guard:
                unread = _unread_outputs(stock, trainer, is_loss_only=prediction_loss_only)
                reference = getattr(trainer, "ref_model", None)
                for module in trainer.model, getattr(reference, "module", reference):  # It may be an engine.
                    if isinstance(module, nn.Module):
                        override(
                            undo, module, _call_impl=partial(self._forward, module, module._call_impl, unread)
                        )
                if getattr(trainer.args, "predict_with_generate", False):
                    override(undo, trainer.model, generate=partial(self._generate, trainer.model.generate))
            return stock(model, inputs, prediction_loss_only, *args, **kwargs)

    @cached_property
    def _guard(self) -> CallGuard | None:
        """None for an engine that cannot drop a call. Without training, the loop itself makes the engine."""
        trainer = self._trainer
        if not trainer.is_deepspeed_enabled:
            return CallGuard(self._device, is_sharded=False)
        from dsbatch.integrations.deepspeed.compat import can_drop_a_step

        if not all(RankGroup.of(self._device).gather([can_drop_a_step(trainer.deepspeed)])[0]):
            return None
        return CallGuard(self._device, is_sharded=trainer.deepspeed.zero_optimization_stage() == 3)

    def _forward(
        self,
        module: nn.Module,
        stock: Callable[..., Any],
        unread: Callable[[Mapping[str, Any]], set[str]],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if self._is_inside_a_call or torch.is_grad_enabled() or module.training:
            return stock(*args, **kwargs)
        arguments = self._trainer.args
        is_half = (
            arguments.bf16 or arguments.fp16 or any(weight.itemsize < 4 for weight in module.parameters())
        )
        calls = self._calls_of(module, "forward", _HALF_TOLERANCE if is_half else _TOLERANCE)
        join = partial(joined_outputs, stock, unread=unread(kwargs))
        with ExitStack() as undo:
            override(undo, self, _is_inside_a_call=True)
            return calls.run(stock, join, CallRows(args, kwargs, image_token_of(self._trainer.model)))

    def _generate(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        model = self._trainer.model

        def setting(name: str) -> Any:
            configs = kwargs.get("generation_config"), model.generation_config
            values = kwargs.get(name), *(getattr(config, name, None) for config in configs)
            value = next((value for value in values if value is not None), None)
            return value[0] if isinstance(value, list) else value

        fill = setting("pad_token_id")
        if fill is None or (fill == 0 and (setting("num_beams") or 1) > 1):  # Beam search takes 0 for none.
            fill = setting("eos_token_id") or 0
        call = CallRows(args, kwargs, image_token_of(model))
        with ExitStack() as undo:
            override(undo, self, _is_inside_a_call=True)
            return self._calls_of(model, "generate", None).run(
                stock, partial(joined_sequences, stock, fill), call, is_exact=not setting("do_sample")
            )

    def _calls_of(self, module: nn.Module, name: str, tolerance: float | None) -> SplitCalls:
        assert self._guard
        if (module, name) not in self._calls:
            self._calls[module, name] = SplitCalls(
                self._guard, self._meter, self._budget, tolerance, is_known=not users_modules(module)
            )
        return self._calls[module, name]


def _unread_outputs(
    prediction_step: Callable[..., Any], trainer: Any, *, is_loss_only: bool
) -> Callable[[Mapping[str, Any]], set[str]]:
    """From a call's arguments to the fields of its result that no code will read."""
    owners = {str(getattr(method, "__module__", None)) for method in (prediction_step, trainer.compute_loss)}
    is_stock = all(owner.startswith("transformers.") for owner in owners) and not trainer.compute_loss_func

    def unread(kwargs: Mapping[str, Any]) -> set[str]:
        if kwargs.get(fused_head.FLAG) and not any(map(is_users, owners)):
            return {"loss"}  # TRL computes its own from the log-probabilities.
        has_own_loss = kwargs.get("labels") is not None and not trainer.label_smoother
        return {"logits"} if is_stock and is_loss_only and has_own_loss else set()

    return unread


class _Predictions(EvalLoopContainer):
    """It moves to the host once it has more than `most_bytes` on a GPU."""

    def __init__(self, most_bytes: float, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._most_bytes = most_bytes

    def add(self, tensors: Any) -> None:
        if self._is_too_large(tensors):  # Joining the two would copy both.
            self.to_cpu_and_numpy()
        super().add(tensors)
        if self._is_too_large(None):
            self.to_cpu_and_numpy()

    def _is_too_large(self, more: Any) -> bool:
        on_gpu = [tensor for tensor in tensors_in([self.tensors, more]) if tensor.is_cuda]
        return bool(on_gpu) and sum(tensor.nbytes for tensor in on_gpu) > self._most_bytes
