"""Reading and writing a parameter's full-precision value and optimizer state, however they are sharded.

DeepSpeed's own checkpoints are tied to the cuts, and under ZeRO to the world size.
"""

from dataclasses import dataclass
from typing import Any

import torch
from deepspeed import comm, zero
from torch import nn

from dsbatch.errors import DsbatchError
from dsbatch.job_files.syntax.document import lookup
from dsbatch.tensors import assign

_COUNTERS = ("global_steps", "global_samples", "micro_steps", "skipped_steps")
_OF_THE_SCALE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


@dataclass(frozen=True)
class _ParameterShard:
    """Where this rank's shard of a parameter lies in the master tensor, which the optimizer updates."""

    master: torch.Tensor
    shape: torch.Size
    start: int = 0
    """The shard's first element in the master tensor."""
    offset: int = 0
    """The shard's first element in the flattened parameter."""
    count: int | None = None
    """The shard's number of elements, or None if the master tensor is exactly this parameter."""
    is_partitioned: bool = False


class EngineState:
    """Call each method on all data-parallel ranks of a stage, in the same order."""

    def __init__(self, engine: Any) -> None:
        sections = (
            lookup(engine.config, "zero_optimization", f"offload_{key}") for key in ("optimizer", "param")
        )
        if any(lookup(section, "device") == "nvme" for section in sections):
            raise DsbatchError(
                "dsbatch cannot checkpoint state that is offloaded to NVMe. Offload to the CPU."
            )
        self._engine = engine
        self._optimizer = getattr(engine.optimizer, "optimizer", engine.optimizer)
        self._shards = _shards(engine)

    def read(self, tensor: torch.Tensor) -> dict[str, Any]:
        """The unsharded `value`, plus a trained parameter's `elementwise` and `other` optimizer state."""
        if not (shard := self._shards.get(id(tensor))):
            with zero.GatheredParameters([tensor]):  # Does nothing below ZeRO 3.
                return {"value": tensor.detach().to("cpu", copy=True)}
        entry = {"value": self._gathered(shard, shard.master), "elementwise": {}, "other": {}}
        for key, held in sorted(self._optimizer.state.get(shard.master, {}).items()):
            if isinstance(held, torch.Tensor) and held.shape == shard.master.shape and key != "step":
                entry["elementwise"][key] = self._gathered(shard, held)
            else:
                entry["other"][key] = held
        return entry

    @torch.no_grad()
    def write(self, tensor: torch.Tensor, entry: dict[str, Any]) -> None:
        with zero.GatheredParameters([tensor], modifier_rank=0):
            assign(tensor, entry["value"])
        if not (shard := self._shards.get(id(tensor))):
            return
        _write_shard(shard, shard.master, entry["value"])
        state = self._optimizer.state[shard.master]
        for key, value in entry.get("elementwise", {}).items():
            if key not in state:
                state[key] = torch.zeros_like(shard.master)
            _write_shard(shard, state[key], value)
        state.update({key: self._as_kept(key, value, shard) for key, value in entry.get("other", {}).items()})

    @property
    def counters(self) -> dict[str, float]:
        return {name: getattr(owner, name) for owner, name in self._counted()}

    def set_counters(self, counters: dict[str, float]) -> None:
        for owner, name in self._counted():
            setattr(owner, name, counters.get(name, getattr(owner, name)))

    def _counted(self) -> list[tuple[Any, str]]:
        wrapper = self._engine.optimizer
        scaler = getattr(wrapper, "loss_scaler", None) or getattr(wrapper, "loss_scale_config", wrapper)
        scale = _OF_THE_SCALE if self._engine.fp16_enabled() else ()
        names = [name for name in scale if getattr(scaler, name, None) is not None]
        return [(self._engine, name) for name in _COUNTERS] + [(scaler, name) for name in names]

    def _gathered(self, shard: _ParameterShard, held: torch.Tensor) -> Any:
        if shard.count is None:
            return held.detach().cpu()
        whole = torch.zeros(shard.shape.numel(), device=self._engine.device)
        whole[shard.offset :][: shard.count] = held.detach()[shard.start :][: shard.count]
        if shard.is_partitioned:
            comm.all_reduce(whole, group=self._engine.data_parallel_group)
        return whole.view(shard.shape).cpu()

    def _as_kept(self, key: str, value: Any, shard: _ParameterShard) -> Any:
        """Convert `value`: torch's optimizers count steps in a tensor, and DeepSpeed's in an int."""
        if key == "step" and not type(self._optimizer).__module__.startswith("torch"):
            return int(value)
        if key == "step":
            on_device = any(self._optimizer.defaults.get(flag) for flag in ("fused", "capturable"))
            return torch.tensor(float(value), device=shard.master.device if on_device else "cpu")
        if isinstance(value, torch.Tensor):
            return value.to(shard.master.device if value.dim() else "cpu", copy=True)
        return value


def _write_shard(shard: _ParameterShard, held: torch.Tensor, value: torch.Tensor) -> None:
    if shard.count is None:
        held.copy_(value)
    else:
        held[shard.start :][: shard.count] = value.flatten()[shard.offset :][: shard.count]


def _shards(engine: Any) -> dict[int, _ParameterShard]:
    """This rank's shard of each trained parameter, by the parameter's id."""
    wrapper = engine.optimizer
    if engine.zero_optimization_stage() == 3:
        return {id(p): _of_zero_3(engine, p) for group in wrapper.fp16_groups for p in group}
    masters = [group["params"] for group in getattr(wrapper, "optimizer", wrapper).param_groups]
    names = ("bit16_groups", "bf16_groups", "fp16_groups")
    groups = next((getattr(wrapper, name) for name in names if hasattr(wrapper, name)), masters)
    shards = {}
    for group, own in zip(groups, masters, strict=True):
        start = 0
        for index, parameter in enumerate(group):
            if hasattr(parameter, "_hp_mapping"):
                shards[id(parameter)] = _of_a_partition(parameter, own[0])
            elif hasattr(wrapper, "fp32_groups_flat"):
                shards[id(parameter)] = _ParameterShard(own[0], parameter.shape, start, 0, parameter.numel())
                start += parameter.numel()
            else:
                shards[id(parameter)] = _ParameterShard(own[index], parameter.shape)
    return shards


def _of_a_partition(parameter: Any, master: torch.Tensor) -> _ParameterShard:
    if (mapping := parameter._hp_mapping) is None:
        return _ParameterShard(master, parameter.shape, count=0, is_partitioned=True)
    own = mapping.lp_fragment_address
    return _ParameterShard(
        master, parameter.shape, mapping.hp_fragment_address.start, own.start, own.numel, True
    )


def _of_zero_3(engine: Any, parameter: Any) -> _ParameterShard:
    wrapper = engine.optimizer
    group, start, size = wrapper.grad_position[wrapper.get_param_id(parameter)]
    offset = size * comm.get_rank(engine.data_parallel_group)
    count = max(0, min(size, parameter.ds_numel - offset))  # The last ranks hold padding.
    return _ParameterShard(
        wrapper.fp32_partitioned_groups_flat[group], parameter.ds_shape, start, offset, count, True
    )


def shape_of(tensor: torch.Tensor | nn.Parameter) -> torch.Size:
    shape: torch.Size = getattr(tensor, "ds_shape", tensor.shape)
    return shape
