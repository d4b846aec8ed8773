"""Moving layers between the stages of a running pipeline engine.

The engine, its process groups, its scheduler and the PyTorch optimizer all stay. Each rank has a module for
every layer, and only those of its own stage hold data. So a move sends tensors, and builds no layer.
"""

import gc
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import nn

from dsbatch.device.collectives import RankGroup
from dsbatch.device.transfer import Incoming, Outgoing, Staging, outline_of
from dsbatch.integrations.deepspeed.pipeline import CutPipeline
from dsbatch.integrations.deepspeed.state import EngineState
from dsbatch.models.deferred_gradients import KEPT_GRADIENT
from dsbatch.monitor.oom import raises_oom, vote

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
    """Call it on all ranks, between steps. After `DroppedStep` the engine is as it was."""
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
    """Raises `DroppedStep` on all ranks, with nothing changed, if any has no room for what it will receive.

    All ranks go through the layers in the same order, so no send waits for a rank that is sending too.
    """
    ranks, own = RankGroup.of(engine.device), engine.stage_id
    rank_of = engine.grid.stage_to_global
    moves = [move for move in _moves(engine.module, cuts) if own in (move.old, move.new)]
    trees = [(move.parameters, [states.get(each) for each in move.parameters], move.tables) for move in moves]
    sent = {move.layer: outline_of(tree) for move, tree in zip(moves, trees, strict=True) if move.old == own}
    outlines = ranks.gather_objects(sent)
    transfers: list[Outgoing | Incoming] = []

    def allocate() -> None:
        staging = Staging(engine.device)
        for move, tree in zip(moves, trees, strict=True):
            if move.old == own:
                transfers.append(Outgoing(tree, rank_of(move.new), staging))
            else:
                sender = rank_of(move.old)
                transfers.append(Incoming(outlines[sender][move.layer], sender, staging))

    vote(ranks, raises_oom(allocate))
    for move, transfer in zip(moves, transfers, strict=True):
        transfer.run()
        if isinstance(transfer, Incoming):
            _install(move, transfer.tree, states)


class _Move(NamedTuple):
    """A layer that goes from the stage `old` to the stage `new`."""

    layer: int
    old: int
    new: int
    parameters: list[nn.Parameter]
    tables: list[dict[str, Any]]
    """The buffers of each of its modules."""


def _moves(module: CutPipeline, cuts: Sequence[int]) -> Iterator[_Move]:
    layers = module.all_layers
    holders = {(module.tied_with(index), module.stage_owner(index)) for index in range(len(layers))}
    for index, layer in enumerate(layers):
        old, new, group = module.stage_owner(index), bisect_right(cuts, index), module.tied_with(index)
        # A stage that runs one of several tied layers has the parameters of all, but only its own buffers.
        lacking = () if (group, new) in holders else group
        holders.add((group, new))
        if old != new:
            parameters = list(nn.ModuleList(layers[each] for each in lacking).parameters())
            yield _Move(index, old, new, parameters, [each._buffers for each in layer.modules()])


def _install(move: _Move, tree: Any, states: _States) -> None:
    values, their_states, their_tables = tree
    for parameter, value, state in zip(move.parameters, values, their_states, strict=True):
        parameter.data = value
        if state:
            states[parameter] = state
    for table, theirs in zip(move.tables, their_tables, strict=True):
        for name, value in theirs.items():
            if value is None or table.get(name) is None or value.layout is not torch.strided:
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
