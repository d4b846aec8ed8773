"""Moving layers between the stages of a running pipeline engine.

The engine, its process groups, its scheduler and the PyTorch optimizer all stay. Each rank has a module for
every layer, and only those of its own stage hold data. So a move sends tensors, and builds no layer.
"""

import gc
from bisect import bisect_right
from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import nn

from dsbatch.device.transfer import receive_tree, send_tree
from dsbatch.integrations.deepspeed.pipeline import CutPipeline
from dsbatch.integrations.deepspeed.state import EngineState
from dsbatch.models.deferred_gradients import KEPT_GRADIENT

_States = dict[torch.Tensor, dict[str, Any]]
"""The optimizer's state by parameter: as the optimizer keeps it, or as `EngineState` reads it."""


def free_other_stages(module: CutPipeline) -> None:
    """Free the data of the layers that this stage does not run."""
    own = set(chain(module.parameters(), module.buffers()))
    for layer in module.all_layers:
        for tensor in chain(layer.parameters(), layer.buffers()):
            if tensor not in own and tensor.layout is torch.strided:
                tensor.grad, tensor.data = None, tensor.new_empty(0)
                vars(tensor).pop(KEPT_GRADIENT, None)


def move_layers(engine: Any, cuts: Sequence[int]) -> None:
    """Call it on all ranks, between steps."""
    module, optimizer = engine.module, engine.basic_optimizer
    if engine.optimizer is optimizer:
        _exchange(engine, cuts, optimizer.state)
        _recut(engine, cuts)
        for parameter in optimizer.state.keys() - set(module.parameters()):
            del optimizer.state[parameter]
    else:
        # ZeRO and half precision keep a stage's weights and state in flat buffers, which must be made again.
        state = EngineState(engine)
        states: _States = {parameter: state.read(parameter) for parameter in _trainable(module)}
        counters = state.counters
        del state
        _exchange(engine, cuts, states)
        _unwrap_optimizer(engine)
        _recut(engine, cuts)
        states = {parameter: states[parameter] for parameter in _trainable(module)}
        _wrap_optimizer(engine)
        state = EngineState(engine)
        for parameter in _trainable(module):
            state.write(parameter, states.pop(parameter))
        state.set_counters(counters)


def _exchange(engine: Any, cuts: Sequence[int], states: _States) -> None:
    """All ranks go through the layers in the same order, so no send waits for a rank that is sending too."""
    module, own = engine.module, engine.stage_id
    layers = module.all_layers
    holders = {(module.tied_with(index), module.stage_owner(index)) for index in range(len(layers))}
    for index, layer in enumerate(layers):
        old, new, group = module.stage_owner(index), bisect_right(cuts, index), module.tied_with(index)
        # A stage that runs one of several tied layers has the parameters of all, but only its own buffers.
        lacking = () if (group, new) in holders else group
        holders.add((group, new))
        if old == new or own not in (old, new):
            continue
        parameters = list(nn.ModuleList(layers[each] for each in lacking).parameters())
        tables = [each._buffers for each in layer.modules()]
        if own == old:
            sent = parameters, [states.get(each) for each in parameters], tables
            send_tree(sent, engine.grid.stage_to_global(new), engine.device)
            continue
        values, their_states, their_tables = receive_tree(engine.grid.stage_to_global(old), engine.device)
        for parameter, value, state in zip(parameters, values, their_states, strict=True):
            parameter.data = value
            if state:
                states[parameter] = state
        for table, theirs in zip(tables, their_tables, strict=True):
            for name, value in theirs.items():
                if value is None or table.get(name) is None:
                    table[name] = value
                else:  # Another module may have the same buffer.
                    table[name].data = value


def _recut(engine: Any, cuts: Sequence[int]) -> None:
    module = engine.module
    module.recut(cuts)
    free_other_stages(module)
    engine.param_names = {parameter: name for name, parameter in module.named_parameters()}
    [group] = engine.basic_optimizer.param_groups
    group["params"] = _trainable(module)


def _unwrap_optimizer(engine: Any) -> None:
    wrapper, engine.optimizer = engine.optimizer, engine.basic_optimizer
    if hasattr(wrapper, "destroy"):
        wrapper.destroy()
    vars(wrapper).clear()  # Hooks keep the object itself alive.
    engine.optimizer.state.clear()
    gc.collect()


def _wrap_optimizer(engine: Any) -> None:
    """As the engine does when it starts."""
    engine._configure_optimizer(engine.basic_optimizer, None)
    if engine._support_torch_style_backward:
        engine.optimizer.register_grad_acc_post_hook(engine._backward_post_hook)


def _trainable(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]
