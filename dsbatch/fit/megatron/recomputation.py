"""What a Megatron job recomputes in the backward pass, from the several flags that can say so."""

from dataclasses import dataclass

from dsbatch.job_files.megatron.arguments import Arguments

COUNTED_MODULES = ("core_attn", "mla_up_proj", "layernorm", "mlp", "moe", "moe_act", "shared_experts")
"""Megatron's other modules are parts of layers that the estimate does not count, such as linear attention."""


@dataclass(frozen=True)
class Recomputation:
    modules: frozenset[str] = frozenset()
    """What selective recomputation covers in each layer."""
    layers: int = 0
    """With full recomputation, the layers in one checkpoint, or those recomputed in a chunk if `is_block`."""
    is_block: bool = False

    @classmethod
    def of(cls, arguments: Arguments) -> "Recomputation":
        granularity = arguments.word("recompute-granularity")
        if arguments.has("recompute-activations"):
            granularity = "selective"
        if granularity == "full" or arguments.has("checkpoint-activations"):
            layers = arguments.number("recompute-num-layers", arguments.number("checkpoint-num-layers", 1))
            return cls(layers=layers, is_block=arguments.word("recompute-method") == "block")
        # The older flag turns selective recomputation on, and with it the default module.
        older = ["moe"] * arguments.has("moe-layer-recompute")
        if granularity != "selective" and not older:
            return cls()
        listed = arguments.words("recompute-modules")
        return cls(frozenset((*(("core_attn",) if listed is None else listed), *older)))
