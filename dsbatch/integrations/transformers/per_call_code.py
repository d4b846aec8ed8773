"""Finding a user's code that runs once for each micro-batch, and so depends on their number."""

import ast
import inspect
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from dsbatch.monitor.user_state import is_unknown_code, is_users, users_modules

_RECORDING_CALLS = {"append", "add", "extend", "print", "info", "debug"}


def has_work_around_the_step(training_step: Callable[..., Any], trainer: Any) -> bool:
    """True unless each override of `training_step` only keeps records, and returns `super()`'s result."""
    overrides = [
        vars(kind)["training_step"] for kind in type(trainer).__mro__ if "training_step" in vars(kind)
    ]
    return not all(map(_only_delegates, {getattr(training_step, "__func__", training_step), *overrides}))


def substep_callbacks(trainer: Any) -> list[Any]:
    """The user's callbacks that have an `on_substep_end`."""
    callbacks = trainer.callback_handler.callbacks
    return [each for each in callbacks if is_users(getattr(each.on_substep_end, "__module__", None))]


def works_between_substeps(trainer: Any) -> bool:
    """True if a callback's `on_substep_end` does more than keep records."""
    methods = (each.on_substep_end for each in substep_callbacks(trainer))
    bodies = (
        _body_of(getattr(each, "__func__", None)) for each in methods if is_unknown_code(each.__module__)
    )
    return not all(
        body is not None and all(_only_records(each) and _sets_only_its_own(each) for each in body)
        for body in bodies
    )


def call_counter(trainer: Any, model: nn.Module) -> str | None:
    """The name of a counter of calls that a pass also reads, as a schedule does."""
    statements = [
        each for function in _per_call_functions(trainer, model) for each in _body_of(function) or ()
    ]
    nodes = [node for statement in statements for node in ast.walk(statement)]
    increments = {node: name for node in nodes if (name := _incremented(node))}
    inside = {each for increment in increments for each in ast.walk(increment)}
    read = {_name_of(node) for node in nodes if node not in inside and _is_read(node)}
    return next((name for name in increments.values() if name in read), None)


def _per_call_functions(trainer: Any, model: nn.Module) -> Iterator[Any]:
    """The user's methods that a pass runs, and the other methods of their class that they name."""
    if is_unknown_code(getattr(trainer.compute_loss_func, "__module__", None)):
        yield trainer.compute_loss_func
    kinds = {kind for owner in [trainer, *users_modules(model)] for kind in type(owner).__mro__}
    for kind in filter(lambda each: is_unknown_code(each.__module__), kinds):
        pending, seen = {"forward", "compute_loss", "training_step", "_prepare_inputs"}, set()
        while pending:
            seen.add(name := pending.pop())
            if inspect.isfunction(function := vars(kind).get(name)):
                yield (function := inspect.unwrap(function))
                pending |= set(function.__code__.co_names) - seen


def _incremented(node: ast.AST) -> str | None:
    """The attribute to which the statement adds 1."""
    if isinstance(node, ast.AugAssign) and ast.unparse(node).endswith(" += 1"):
        return _name_of(node.target)
    if isinstance(node, ast.Assign) and (value := ast.unparse(node.value)).endswith(" + 1"):
        name = _name_of(node.targets[0])
        return name if name and name in value else None
    return None


def _name_of(node: ast.AST) -> str | None:
    return node.attr if isinstance(node, ast.Attribute) else None


def _is_read(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load)


def _sets_only_its_own(statement: ast.stmt) -> bool:
    """False if it sets an attribute of the model, or of anything but the callback and the loop's flags."""
    return all(
        ast.unparse(node.value) in ("self", "control")
        for node in ast.walk(statement)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    )


def _only_delegates(function: Any) -> bool:
    if inspect.isfunction(function) and not is_unknown_code(function.__globals__.get("__name__")):
        return not hasattr(function, "__wrapped__") or _only_delegates(function.__wrapped__)
    if not (body := _body_of(function)):
        return False
    *earlier, last = body
    result = last.value if isinstance(last, ast.Return) else None
    if isinstance(result, ast.Name) and earlier and isinstance(call := earlier.pop(), ast.Assign):
        # As in `loss = super().training_step(...)`, and then `return loss`.
        result = call.value if ast.unparse(call.targets[0]) == result.id else None
    has_other_call = any(_is_the_call(node) for statement in earlier for node in ast.walk(statement))
    return _is_the_call(result) and not has_other_call and all(map(_only_records, earlier))


def _body_of(function: Any) -> list[ast.stmt] | None:
    if not inspect.isfunction(function):
        return None
    try:
        [definition] = ast.parse(textwrap.dedent(inspect.getsource(function.__code__))).body
    except (OSError, SyntaxError, ValueError):
        return None
    return definition.body if isinstance(definition, ast.FunctionDef) else None


def _only_records(statement: ast.stmt) -> bool:
    """True for a statement that sets a name or an attribute, checks something, or adds to a log."""
    if isinstance(statement, ast.If):
        return all(map(_only_records, [*statement.body, *statement.orelse]))
    if isinstance(statement, ast.Assign | ast.AugAssign):
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        return not any(
            word in ast.unparse(target) for target in targets for word in (".data", ".grad", ".weight")
        )
    if isinstance(statement, ast.Expr) and isinstance(call := statement.value, ast.Call):
        return ast.unparse(call.func).rpartition(".")[2] in _RECORDING_CALLS
    return isinstance(
        statement, ast.Expr | ast.Assert | ast.Raise | ast.Pass | ast.Return | ast.Global | ast.Nonlocal
    )


def _is_the_call(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "training_step"
