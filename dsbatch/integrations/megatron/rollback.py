"""Undoing what a dropped attempt has left in Megatron. A `Snapshot` has the buffers and the random state."""

from collections.abc import Sequence
from copy import copy
from typing import Any

from megatron.core import rerun_state_machine, tensor_parallel
from torch import nn
from torch.distributed import distributed_c10d

_OF_ONE_FORWARD = "FineGrainedActivationOffloadingInterface", "CheckpointWithoutOutput"
"""A layer holds objects of these types during its forward, and makes new ones in the next."""


class Rollback:
    """Make it before the attempt."""

    def __init__(self, chunks: Sequence[Any], config: Any) -> None:
        self._chunks = chunks
        self._config = config
        self._generators = dict(tensor_parallel.get_cuda_rng_tracker().get_states())
        self._running_timers = self._started_timers()
        self._reruns = getattr(rerun_state_machine, "_GLOBAL_RERUN_STATE_MACHINE", None)
        self._rerun_state = _copied(vars(self._reruns)) if self._reruns else {}

    def drop_gradients(self) -> None:
        """It runs no collective."""
        for chunk in self._chunks:
            chunk.zero_grad()
            for module in chunk.modules():
                _release_activations(module)

    def restore(self) -> None:
        """Call it on all ranks, once they have issued the same collectives."""
        self.drop_gradients()
        distributed_c10d._world.pg_coalesce_state.clear()  # Or later collectives would only be queued.
        for chunk in self._chunks:
            if hasattr(chunk, "bucket_groups"):
                _reset_ddp(chunk)
        if self._generators:
            tensor_parallel.get_cuda_rng_tracker().set_states(dict(self._generators))
        for timer in self._started_timers() - self._running_timers:
            timer.stop()
        if self._reruns:  # The zeros that stood in for a failed rank may have given a loss that is NaN.
            vars(self._reruns).update(_copied(self._rerun_state))
        if getattr(self._config, "num_moe_experts", None):
            _clear_router_logs()

    def _started_timers(self) -> set[Any]:
        timers = getattr(getattr(self._config, "timers", None), "_timers", {})
        return {timer for timer in timers.values() if getattr(timer, "_started", False)}


def _copied(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: copy(value) if isinstance(value, dict) else value for name, value in attributes.items()}


def _release_activations(module: nn.Module) -> None:
    """A tensor that a failed forward has left in a layer holds the activations of all earlier layers."""
    for name, value in vars(module).items():
        if type(value).__name__ in _OF_ONE_FORWARD:
            vars(module)[name] = None
    dispatcher = getattr(module, "token_dispatcher", None)
    for name in ("probs", "local_probs"):
        if hasattr(dispatcher, name):
            setattr(dispatcher, name, None)


def _reset_ddp(ddp: Any) -> None:
    for group in [*ddp.bucket_groups, *ddp.expert_parallel_bucket_groups]:
        for name in ("grad_reduce_handle", "param_gather_handle"):
            if handle := getattr(group, name):
                handle.wait()
                setattr(group, name, None)
        group.per_param_grad_ready_counts = {}  # In the first step, these would be taken for complete.
    if ddp.ddp_config.overlap_param_gather:
        # The ranks differ in which gathers they have sent, and a failed rank has sent zeros for its shard.
        ddp.start_param_sync(force_sync=True)
    ddp.zero_grad_buffer()


def _clear_router_logs() -> None:
    from megatron.core.transformer.moe import moe_utils

    if hasattr(moe_utils, "get_moe_metrics_tracker"):
        moe_utils.get_moe_metrics_tracker().clear()
    else:
        moe_utils.clear_aux_losses_tracker()
