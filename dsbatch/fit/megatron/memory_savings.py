"""The flags that a Megatron script lacks, and that would lower its estimated peak."""

from collections.abc import Iterator, Sequence

from dsbatch.fit.megatron.layouts import flags_of
from dsbatch.fit.megatron.recomputation import Recomputation
from dsbatch.fit.megatron.transformer_layer import has_fused_attention
from dsbatch.fit.megatron.transformer_memory import Transformer
from dsbatch.job_files.findings import Setting
from dsbatch.job_files.megatron.arguments import Arguments
from dsbatch.job_files.megatron.rules import layout_errors
from dsbatch.records.candidates import Candidate

_LAYOUTS_TRIED = 12
_LEAST_SAVING = 0.01


def savings(arguments: Arguments, candidates: Sequence[Candidate], zero_stage: int) -> list[str]:
    """The changes that would each lower the lowest peak, as words for a user. The largest saving is first."""
    by_peak = sorted(candidates, key=lambda each: each.highest_peak_bytes)
    peaks: dict[str, int] = {}
    for advice, flags in _lacking(arguments):
        for each in by_peak[:_LAYOUTS_TRIED]:
            trial = arguments.changed({**flags_of(each, arguments), **flags})
            model = Transformer(trial, each.accumulation or 1, zero_stage)
            peak = max(stage.total for stage in model.stages())
            if peak < (1 - _LEAST_SAVING) * by_peak[0].highest_peak_bytes and not layout_errors(trial):
                peaks[advice] = min(peak, peaks.get(advice, peak))
    return sorted(peaks, key=peaks.__getitem__)


def _lacking(arguments: Arguments) -> Iterator[tuple[str, dict[str, Setting]]]:
    switches = ["sequence-parallel"]
    if arguments.is_deepspeed:
        switches += ["use-flash-attn"] * (not has_fused_attention(arguments))
    else:
        switches += ["use-distributed-optimizer"]
        switches += ["no-create-attention-mask-in-dataloader"] * _has_plain_causal_mask(arguments)
    for flag in switches:
        if flag not in arguments.values:
            yield f"--{flag}", {flag: True}
    if Recomputation.of(arguments).layers:
        return
    if arguments.is_deepspeed:
        yield "--checkpoint-activations", {"checkpoint-activations": True}
        return
    selective = ("recompute-activations", "recompute-modules", "moe-layer-recompute")
    full: dict[str, Setting] = {"recompute-granularity": "full", "recompute-method": "uniform"}
    full |= {"recompute-num-layers": 1, **dict.fromkeys(selective, False)}
    if any(flag in arguments.values for flag in full):
        yield "full recomputation in place of selective", full
    else:
        yield "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1", full


def _has_plain_causal_mask(arguments: Arguments) -> bool:
    """True if the attention kernel can do without the loader's mask."""
    return has_fused_attention(arguments) and "reset-attention-mask" not in arguments.values
