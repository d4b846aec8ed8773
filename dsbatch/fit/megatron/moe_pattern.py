"""Which layers of a Megatron model have experts."""

from functools import lru_cache

from dsbatch.job_files.megatron.arguments import LAYERS, Arguments
from dsbatch.job_files.megatron.layer_lists import layer_list
from dsbatch.job_files.syntax.values import size_of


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
    found = layer_list(text)
    return tuple(map(bool, found)) if found and len(found) == layers else None
