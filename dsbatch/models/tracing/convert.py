"""From an unmodified model to the plans of its layers."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from dsbatch.errors import SettingError, one_line
from dsbatch.models.calling import batch_of, call, failure_on, forked_rng, tensors_of, undisturbed
from dsbatch.models.layers import Layer, LayerPlan
from dsbatch.models.tracing.partition import Program, slice_trace
from dsbatch.models.tracing.trace import is_chain, trace
from dsbatch.models.trial import HOST, moved, run_trial

MAX_MODULES = 50_000


def convert(
    model: nn.Module,
    example: Any,
    name: str,
    device: torch.device = HOST,
    *,
    keeps_children: bool = False,
    other_example: Any = None,
) -> list[LayerPlan]:
    """With `keeps_children`, the children of an `nn.Sequential` are its layers, unless they are large.

    The layers are for `device`. They must also be right for `other_example`, an input of another length.
    """
    if not tensors_of(example) or any(tensor.dim() == 0 or not len(tensor) for tensor in tensors_of(example)):
        raise SettingError(
            "The example must be a batch: a tensor, or a tuple of them, with samples along the first axis."
        )
    if sum(1 for _ in model.modules()) > MAX_MODULES:
        raise SettingError(
            f"{name} has over {MAX_MODULES:,} modules, the limit for a trace. List its layers by hand."
        )

    def work() -> list[LayerPlan]:
        inputs, other_inputs = moved((example, other_example), device)
        return _convert(model, inputs, other_inputs, name, keeps_children and is_chain(model))

    return run_trial(model, device, work)


def _convert(
    model: nn.Module, example: Any, other_example: Any, name: str, keeps_children: bool
) -> list[LayerPlan]:
    with undisturbed(model), _without_cache(model):
        # This first forward pass also fills any caches that the model keeps.
        expected = try_out(model.eval(), example, name)
        traced = trace(model, example, trusts_children=keeps_children)
    plans = _plans(model, slice_trace(traced, list(model.children()) * keeps_children), traced.parts)
    with undisturbed(model):
        _check(plans, example, expected, name)
        if other_example is not None:
            expected = try_out(model.eval(), other_example, name)
            _check(plans, other_example, expected, f"{name}, at another length than the traced one,")
    return plans


def _without_cache(model: nn.Module) -> ExitStack:
    """A Hugging Face model would pass a key-value cache to its blocks, which then could not stay whole."""
    undo = ExitStack()
    for module in model.modules():
        config: Any = getattr(module, "config", None)
        if getattr(config, "use_cache", None) is True:
            config.use_cache = False
            undo.callback(setattr, config, "use_cache", True)
    return undo


def as_one_layer(model: nn.Module) -> list[LayerPlan]:
    program = Program(lambda layer, inputs: call(layer.model, inputs), None, None, ["model"])
    return _plans(model, [{True: program, False: program}], {"model": model}, is_traced=False)


def try_out(model: nn.Module, example: Any, name: str) -> Any:
    try:
        with torch.no_grad(), forked_rng(tensor.device for tensor in tensors_of(example)):
            return call(model, batch_of(example, 2))
    except Exception as error:
        raise SettingError(failure_on(name, example, error)) from error


def _plans(
    model: nn.Module, layers: list[dict[bool, Program]], parts: Mapping[str, Any], *, is_traced: bool = True
) -> list[LayerPlan]:
    state = model.state_dict(keep_vars=True)
    names: dict[int, list[str]] = defaultdict(list)
    for name, value in (*model.named_modules(remove_duplicate=False), *state.items()):
        names[id(value)].append(name)
    with undisturbed(model):
        held_in_eval = {module for module in model.train().modules() if not module.training}

    plans = []
    covered: set[str] = set()
    for programs in layers:
        own = {key: parts[key] for program in programs.values() for key in program.parts}
        modules = [(key, part) for key, part in own.items() if isinstance(part, nn.Module)]
        resting = [
            name
            for key, part in modules
            for name, each in part.named_modules(prefix=key)
            if each in held_in_eval
        ]
        plans.append(
            LayerPlan(
                programs,
                own,
                {key: names[id(part)] for key, part in own.items()},
                resting,
                model.training,
                is_traced,
            )
        )
        covered |= plans[-1].state(own).keys()
    # A tensor with several names may be used under only one, and the others become aliases. State that no
    # layer uses is carried through unchanged.
    for key in state.keys() - covered:
        value = state[key]
        held = ((plan, name) for plan in plans for name in names[id(value)] if name in plan.state(plan.parts))
        if found := next(held, None):
            owner, name = found
            owner.aliases[key] = name
        elif isinstance(value, torch.Tensor):
            plans[0].unused[key] = value.detach().cpu() if value.is_cuda else value.detach()
        else:
            plans[0].unused[key] = value
    return plans


def _check(plans: list[LayerPlan], example: Any, expected: Any, name: str) -> None:
    """Compare the layers' output with the model's, at a batch size that was not traced.

    In training mode, where the output may be random, the layers only have to run.
    """
    advice = "Set `keep_whole = True` on any module that keeps state in Python or leaves PyTorch."
    device = tensors_of(example)[0].device
    try:
        with torch.no_grad():
            chain = nn.Sequential(*(Layer(plan, plan.parts, device=device) for plan in plans))
            found = chain.eval()(batch_of(example, 2))
        with torch.enable_grad(), undisturbed(chain):
            chain.train()(batch_of(example, 2))
    except Exception as error:
        raise SettingError(
            f"The layers of {name} fail on an input that the model accepts ({one_line(error)}). {advice}"
        ) from error
    for ours, theirs in zip(tensors_of(found), tensors_of(expected), strict=False):
        scale = 0.0 if theirs.is_meta else float(theirs.float().nan_to_num(0, 0, 0).abs().max())
        if ours.shape != theirs.shape or not (
            theirs.is_meta or torch.allclose(ours.float(), theirs.float(), 0.01, 0.01 * scale, equal_nan=True)
        ):
            raise SettingError(f"The layers of {name} and the whole model give different outputs. {advice}")
