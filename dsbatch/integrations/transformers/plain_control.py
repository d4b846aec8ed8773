"""The counterpart of `EngineControl` for a Trainer without DeepSpeed, on one device or under DDP.

DDP reduces gradients during backward, from C++, where a rank that ran out of memory could not join in. So the
passes go around DDP, and the gradients are averaged once all ranks have finished theirs.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import distributed, nn
from torch._utils import _flatten_dense_tensors, _take_tensors, _unflatten_dense_tensors
from torch.nn.parallel import DistributedDataParallel

from dsbatch.device.collectives import RankGroup
from dsbatch.device.timer import StepTimer
from dsbatch.errors import SettingError
from dsbatch.integrations.guard import PassGuard
from dsbatch.overrides import override


class PlainControl:
    updates_in_backward = False

    def __init__(
        self, trainer: Any, engine: nn.Module, ranks: RankGroup, timer: StepTimer, *, has_own_step: bool
    ) -> None:
        """`has_own_step` is true if `training_step` has a user's code, which may call backward itself."""
        self._trainer = trainer
        self._has_own_step = has_own_step
        self._accelerator = trainer.accelerator
        self._timer = timer
        self._ddp = engine if isinstance(engine, DistributedDataParallel) else None
        if self._ddp and self._ddp._comm_hooks:
            raise SettingError(
                "dsbatch does not support DDP's communication hooks, so train this job without it."
            )
        module = self._ddp.module if self._ddp else engine
        self.optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
        is_half = self._accelerator.mixed_precision != "no" or any(
            weight.dtype in (torch.float16, torch.bfloat16) for weight in module.parameters()
        )
        self.guard = _AroundDdp(
            engine, module, ranks, timer, can_drop=_can_drop_a_step(module), is_half=is_half
        )
        self.guard.optimizer = self.optimizer

    @property
    def lr(self) -> float:
        return float(self.optimizer.param_groups[0]["lr"])

    @property
    def skipped_updates(self) -> int:
        return 0  # The loop's own update comes later.

    def backward_and_update(self) -> tuple[Callable[..., Any], Callable[..., Any]]:
        return self._accelerator.backward, self._reduce_at_the_boundary

    def intercept(
        self, undo: ExitStack, backward: Callable[..., Any], update: Callable[..., Any] = lambda: None
    ) -> None:
        is_in_backward = False

        def with_update(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
            nonlocal is_in_backward
            is_nested, is_in_backward = is_in_backward, True
            try:
                function(*args, **kwargs)
            finally:
                is_in_backward = is_nested
            if not is_nested:
                update()

        override(undo, self._accelerator, backward=partial(with_update, backward))
        if self._ddp and self._has_own_step:  # DDP would also reduce the gradients of a `loss.backward()`.
            override(undo, torch.autograd, backward=partial(with_update, torch.autograd.backward))

    def begin_step(self, undo: ExitStack, regrouped_batches: int | None) -> None:
        if self._ddp and self._ddp.will_sync_module_buffers():  # As DDP's first forward pass of a step does.
            self._timer.run("collectives", self._ddp._sync_buffers)

    def set_boundary(self, is_last: bool) -> None:
        """The accelerator's `sync_gradients` already says so."""

    def _reduce_at_the_boundary(self) -> None:
        if self._ddp and self._accelerator.sync_gradients:
            self._timer.run("collectives", _average_gradients, self._ddp, self.guard.ranks)


class _AroundDdp(PassGuard):
    optimizer: torch.optim.Optimizer

    def drop_gradients(self) -> None:
        super().drop_gradients()
        self.optimizer.zero_grad()  # It may have weights outside the model, such as a loss's temperature.

    def run(self, passes: Callable[[], None]) -> None:
        with ExitStack() as undo:
            if self.engine is not self.module:
                override(undo, self.engine, forward=self.module.__call__)
            super().run(passes)


def _can_drop_a_step(module: nn.Module) -> bool:
    """A hook on the accumulated gradient may make the update, as a layer-wise optimizer's does."""
    has_hooks = any(weight._post_accumulate_grad_hooks for weight in module.parameters())
    return not has_hooks and not any(isinstance(layer, nn.SyncBatchNorm) for layer in module.modules())


@torch.no_grad()
def _average_gradients(ddp: DistributedDataParallel, ranks: RankGroup) -> None:
    """As under DDP, a weight that no rank has used keeps no gradient."""
    named = ddp.module.named_parameters()
    weights = [
        weight for name, weight in named if weight.requires_grad and name not in ddp.parameters_to_ignore
    ]
    used_by_rank = ranks.gather_objects(bytes(weight.grad is not None for weight in weights))
    gradients = []
    for weight, *is_used in zip(weights, *used_by_rank, strict=True):
        if weight.grad is None and any(is_used):
            weight.grad = torch.zeros_like(weight)
        if weight.grad is not None:
            gradients.append(weight.grad.div_(ranks.size))
    for bucket in _take_tensors(gradients, ddp.bucket_bytes_cap):
        if bucket[0].is_sparse or (len(bucket) == 1 and bucket[0].is_contiguous()):
            for gradient in bucket:
                distributed.all_reduce(gradient, group=ddp.process_group)
        else:
            flat = _flatten_dense_tensors(bucket)
            distributed.all_reduce(flat, group=ddp.process_group)
            torch._foreach_copy_(bucket, _unflatten_dense_tensors(flat, bucket))
