"""Which layers of a Megatron model have experts."""

import ast
from functools import lru_cache

from dsbatch.jobs.megatron.arguments import LAYERS, Arguments
from dsbatch.jobs.values import size_of

_MAX_CHARS = 2000


def moe_layers(arguments: Arguments) -> tuple[bool, ...] | None:
    """For each layer, whether it has experts. None if --moe-layer-freq does not give one entry for each."""
    layers = arguments.needed(LAYERS)
    if arguments.number("num-experts") < 2:
        return (False,) * layers
    if arguments.is_deepspeed:
        interval = arguments.number("expert-interval", 2)
        return tuple((index + 1) % interval == 0 for index in range(layers))
    return _pattern("".join(arguments.words("moe-layer-freq") or ("1",)).strip("'\""), layers)


@lru_cache(maxsize=8)
def _pattern(text: str, layers: int) -> tuple[bool, ...] | None:
    if interval := size_of(text):
        return tuple(index % interval == 0 for index in range(layers))
    try:
        found = _value(ast.parse(text, mode="eval").body, layers) if len(text) <= _MAX_CHARS else None
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    return tuple(map(bool, found)) if isinstance(found, list) and len(found) == layers else None


def _value(node: ast.expr, limit: int) -> int | list[int]:
    """The value of an expression such as `[0]*3+[1]*58`. Raises `ValueError` before it outgrows `limit`."""
    match node:
        case ast.Constant(value=int(number)):
            return number
        case ast.List(elts=items):
            entries = [each for item in items if isinstance(each := _value(item, limit), int)]
            if len(entries) == len(items):
                return entries
        case ast.BinOp(left, operator, right):
            match _value(left, limit), operator, _value(right, limit):
                case int(first), ast.Add(), int(second):
                    return first + second
                case list(head), ast.Add(), list(tail) if len(head) + len(tail) <= limit:
                    return head + tail
                case (list(run), ast.Mult(), int(times)) | (int(times), ast.Mult(), list(run)):
                    if max(1, len(run)) * times <= limit:
                        return run * times
    raise ValueError("not a list of layers")
