"""Flags with an entry for each layer, which Megatron evaluates as Python: `[0]*3+[1]*58`."""

import ast
from functools import lru_cache

from dsbatch.job_files.megatron.arguments import LAYERS, Arguments
from dsbatch.job_files.syntax.values import size_of

_MAX_CHARS, _MAX_ENTRIES = 2000, 20_000


def moe_layers(arguments: Arguments) -> tuple[bool, ...] | None:
    """For each layer, whether it has experts. None if --moe-layer-freq does not give one entry for each."""
    layers = arguments.needed(LAYERS)
    if arguments.number("num-experts") < 2:
        return (False,) * layers
    if arguments.is_deepspeed:
        interval = arguments.number("expert-interval", 2)
        return tuple((index + 1) % interval == 0 for index in range(layers))
    text = "".join(arguments.words("moe-layer-freq") or ("1",)).strip("'\"")
    if period := size_of(text):
        return tuple(index % period == 0 for index in range(layers))
    found = layer_list(text)
    return tuple(map(bool, found)) if found and len(found) == layers else None


@lru_cache(maxsize=8)
def layer_list(text: str) -> tuple[int, ...] | None:
    """The entries, or None if the text is not such a list, or is too long."""
    try:
        found = _value(ast.parse(text.strip("'\""), mode="eval").body) if len(text) <= _MAX_CHARS else None
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    return tuple(found) if isinstance(found, list) else None


def _value(node: ast.expr) -> int | list[int]:
    """Raises `ValueError` before a list outgrows the limit."""
    match node:
        case ast.Constant(value=int(number)):
            return number
        case ast.List(elts=items):
            entries = [each for item in items if isinstance(each := _value(item), int)]
            if len(entries) == len(items):
                return entries
        case ast.BinOp(left, operator, right):
            match _value(left), operator, _value(right):
                case int(first), ast.Add(), int(second):
                    return first + second
                case list(head), ast.Add(), list(tail) if len(head) + len(tail) <= _MAX_ENTRIES:
                    return head + tail
                case (list(run), ast.Mult(), int(times)) | (int(times), ast.Mult(), list(run)):
                    if max(1, len(run)) * times <= _MAX_ENTRIES:
                        return run * times
    raise ValueError("not a list of layers")
