"""The context-parallel sizes that a plan tries for a Megatron job."""

from dsbatch.batch import divisors
from dsbatch.fit.megatron.transformer_layer import has_fused_attention, is_local
from dsbatch.job_files.findings import GPUS
from dsbatch.job_files.megatron.arguments import SEQUENCE, Arguments

MIN_TOKENS = 1024
"""The shortest part of a sequence that the search gives to a context-parallel rank."""
_PROGRAMS = ("pretrain_gpt.py",)
"""These split each batch along the sequence. Another program may give every rank the whole sequence."""
_TIED_TO_THE_SIZE = (
    *("hierarchical-context-parallel-sizes", "hybrid-context-parallel", "cp-comm-type"),
    *("window-size", "softmax-type", "reset-attention-mask"),
)
"""With these flags, the valid sizes depend on the kind of communication or on the attention kernel."""


def context_sizes(arguments: Arguments, program: str) -> list[int]:
    """The script's own size, and the others that are worth trying if the job can change it."""
    if why_fixed(arguments, program):
        return [arguments.cp]
    most = max(1, arguments.needed(SEQUENCE) // MIN_TOKENS)
    return sorted({arguments.cp, *(size for size in divisors(arguments.number(GPUS)) if size <= most)})


def why_fixed(arguments: Arguments, program: str) -> str | None:
    """The reason that only the script's own size is tried, as a clause, or None if the size is searched."""
    if arguments.is_deepspeed:
        return "Megatron-DeepSpeed has none"
    if is_local(arguments) or not has_fused_attention(arguments):
        return "it needs Transformer Engine's fused attention, in bf16 or fp16"
    if flag := next((each for each in _TIED_TO_THE_SIZE if each in arguments.values), None):
        return f"--{flag} restricts its sizes"
    if program not in _PROGRAMS and arguments.cp_flag not in arguments.values:
        return f"the program may not support it; if it does, add --{arguments.cp_flag} 1"
    return None
