"""Checks for settings that are each valid, but conflict with one another."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any

from dsbatch.batch import Sizes
from dsbatch.errors import SettingError
from dsbatch.jobs.budget import Budget, BudgetError
from dsbatch.jobs.document import dotted, lookup
from dsbatch.jobs.elasticity import Elasticity
from dsbatch.jobs.findings import Finding
from dsbatch.jobs.layout import AUTOTP_KEY, PARALLEL_KEYS, Layout, count, stated_parallel_sizes
from dsbatch.jobs.sizes import ACCUMULATION_KEY, GLOBAL_KEY, first_size_key
from dsbatch.units import counted

_ZERO = "zero_optimization"
_MAX_BUBBLE = 1 / 3
TORCH_ADAM_OPTIONS = frozenset({"fused", "foreach", "capturable", "maximize"})
_REPLACED = {
    "cpu_offload": "offload_optimizer",
    "cpu_offload_param": "offload_param",
    "stage3_gather_fp16_weights_on_model_save": "stage3_gather_16bit_weights_on_model_save",
}
UNSCALED_FP16 = (
    "With fp16 at ZeRO stage 0, DeepSpeed 0.19.3 to 0.20.3 divides the gradients by a loss scale that it "
    "never applied, so the model barely learns."
)


def zero_stage(config: dict[str, Any]) -> int:
    return 1 if config.get(_ZERO) is True else count(lookup(config, _ZERO, "stage")) or 0


def has_unscaled_fp16(config: dict[str, Any], *, is_asked_for: bool = False) -> bool:
    """True for fp16 with loss scaling at ZeRO stage 0, which triggers the bug in `UNSCALED_FP16`.

    `is_asked_for` means that the Trainer or accelerate turns fp16 on, unless the config turns it off.
    """
    enabled = lookup(config, "fp16", "enabled", default="auto")
    is_fp16 = enabled is True or (enabled == "auto" and is_asked_for)
    is_stage_0 = not zero_stage(config) and lookup(config, _ZERO, "stage") != "auto"
    return is_fp16 and is_stage_0 and lookup(config, "fp16", "loss_scale") != 1


def needs_zero_for_fp16(config: dict[str, Any]) -> bool:
    """True if dsbatch must run this job at ZeRO 1, which makes the same update but does scale the loss.

    LAMB is excluded: it works per tensor, so ZeRO would change its update.
    """
    return has_unscaled_fp16(config) and str(lookup(config, "optimizer", "type")).lower() != "lamb"


def fp16_findings(config: dict[str, Any]) -> Iterator[Finding]:
    path, fix = ("fp16", "enabled"), "Use ZeRO stage 1, which makes the same update, or bf16."
    if "dsbatch" in config and needs_zero_for_fp16(config):
        yield Finding("note", path, UNSCALED_FP16, "dsbatch runs this job at ZeRO stage 1 instead.")
    elif has_unscaled_fp16(config):
        yield Finding("warning", path, UNSCALED_FP16, fix)
    elif lookup(config, *path) == "auto" and has_unscaled_fp16(config, is_asked_for=True):
        yield Finding("note", path, UNSCALED_FP16, "Do not pass --fp16 with this file, or use ZeRO stage 1.")


def optimizer_findings(config: dict[str, Any]) -> Iterator[Finding]:
    """Warn of options that only PyTorch's Adam has. dsbatch's own jobs get that optimizer automatically."""
    params = lookup(config, "optimizer", "params")
    is_adam = str(lookup(config, "optimizer", "type")).lower() in ("adam", "adamw")
    if is_adam and isinstance(params, dict) and not params.get("torch_adam") and "dsbatch" not in config:
        for key in sorted(params.keys() & TORCH_ADAM_OPTIONS):
            cause = f"\"{key}\" is an option of PyTorch's Adam, and DeepSpeed's own Adam refuses it."
            yield Finding("warning", ("optimizer", "params", key), cause, 'Add "torch_adam": true.')


def precision_findings(config: dict[str, Any]) -> Iterator[Finding]:
    value = partial(lookup, config)
    bf16 = "bf16" if config.get("bf16") is not None else "bfloat16"
    if value("fp16", "enabled") is True and value(bf16, "enabled") is True:
        yield Finding("error", (bf16, "enabled"), "fp16 and bf16 are both enabled.", "Turn one off.")
    scale = value("fp16", "loss_scale", default=0)
    if _is_number(scale) and scale < 0:
        yield Finding(
            "error",
            ("fp16", "loss_scale"),
            "fp16.loss_scale is negative.",
            "Give 0 for dynamic loss scaling.",
        )
    for key in ("loss_scale_window", "min_loss_scale"):
        size = value("fp16", key)
        if value("fp16", "enabled") is True and scale in (0, "auto") and _is_number(size) and size <= 0:
            yield Finding(
                "error", ("fp16", key), f"fp16.{key} is {size}.", "A dynamic loss scale needs 1 or more."
            )
    for path in (("fp16", "fp16_master_weights_and_grads"), (bf16, "bf16_master_weights_and_grads")):
        if value(*path) is True and not zero_stage(config):
            yield Finding(
                "error", path, f"{dotted(path)} needs ZeRO.", "Use stage 1, 2 or 3, or turn it off."
            )
    if (
        value(bf16, "bf16_optimizer_states") is True
        and value(bf16, "bf16_master_weights_and_grads") is not True
    ):
        cause = "bf16_optimizer_states needs bf16_master_weights_and_grads."
        yield Finding(
            "error",
            (bf16, "bf16_optimizer_states"),
            cause,
            "Turn on bf16_master_weights_and_grads, or turn off bf16_optimizer_states.",
        )


def zero_findings(config: dict[str, Any]) -> Iterator[Finding]:
    section, stage = config.get(_ZERO), zero_stage(config)
    if not isinstance(section, dict):
        return
    given = {key for key, value in section.items() if value != "auto"}
    for old, new in _REPLACED.items():
        if old in given and given & {new, new.removeprefix("stage3_")}:
            yield Finding(
                "error",
                (_ZERO, old),
                f"{old} is the old name of {new}, and both are given.",
                "Delete the old key.",
            )
    ratio = lookup(section, "offload_optimizer", "ratio")
    if _is_number(ratio) and ratio < 1 and stage != 3:
        path = (_ZERO, "offload_optimizer", "ratio")
        yield Finding("error", path, "A partial offload needs ZeRO stage 3.", "Use stage 3, or ratio 1.")
    if section.get("compute_grad_norm") is False and stage not in (1, 2):
        cause = "compute_grad_norm can be false only at ZeRO stage 1 or 2."
        yield Finding("error", (_ZERO, "compute_grad_norm"), cause, "Delete it.")


def job_findings(config: dict[str, Any]) -> Iterator[Finding]:
    """Check the keys of the `dsbatch` section against each other. The section must have passed the schema."""
    section = config.get("dsbatch", {})
    cuts, stages = section.get("cuts"), section.get("stages", 1)
    if stages == "auto":
        if cuts is not None:
            cause = 'dsbatch.cuts fixes the number of stages, which conflicts with "stages": "auto".'
            yield Finding(
                "error", ("dsbatch", "cuts"), cause, "Delete the cuts, or give the number of stages."
            )
        if config.get(GLOBAL_KEY) is None:
            cause = 'With "stages": "auto", the global batch would depend on the stages chosen.'
            yield Finding("error", ("dsbatch", "stages"), cause, f"Add {GLOBAL_KEY}.")
    elif cuts is not None and len(cuts) != stages - 1:
        cause = f"dsbatch.cuts has {counted(len(cuts), 'cut')}, and dsbatch.stages is {stages}."
        yield Finding("error", ("dsbatch", "cuts"), cause, f'Give {stages - 1}, or leave "cuts" out.')
    if section.get("augment") and section.get("dataset") not in (None, "cifar10", "synthetic"):
        cause = "dsbatch.augment applies CIFAR-10's crop and flip, and does not work with this dataset."
        yield Finding(
            "error", ("dsbatch", "augment"), cause, "Delete it. A custom dataset can do its own augmentation."
        )
    if lookup(section, "monitor", "max_tokens") and not section.get("length"):
        cause = "dsbatch.monitor.max_tokens needs dsbatch.length, which gives a sample's tokens."
        yield Finding(
            "error", ("dsbatch", "monitor", "max_tokens"), cause, "Add that key, or delete this one."
        )
    if section.get("length") and (
        section.get("batch_norm_group") or lookup(section, "monitor", "mode") == "elastic"
    ):
        cause = "Regrouping by dsbatch.length works with neither batch_norm_group nor elastic mode."
        yield Finding("error", ("dsbatch", "length"), cause, "Delete one of them.")
    if cuts and any(earlier >= later for earlier, later in pairwise(cuts)):
        yield Finding(
            "error", ("dsbatch", "cuts"), "dsbatch.cuts must increase.", "List each once, in order."
        )
    if (budget := lookup(section, "monitor", "memory_budget")) is not None:
        try:
            Budget.parse(budget)
        except BudgetError as error:
            cause, _, fix = str(error).rpartition(". ")
            yield Finding("error", ("dsbatch", "monitor", "memory_budget"), f"{cause}.", fix)
    try:
        Elasticity.parse(
            **{
                key: value
                for key, value in section.get("monitor", {}).items()
                if key in ("mode", "global_batch", "lr_scaling")
            }
        )
    except SettingError as error:
        cause, _, fix = str(error).rpartition(". ")
        yield Finding("error", ("dsbatch", "monitor"), f"{cause}.", fix)


def layout_findings(config: dict[str, Any], layout: Layout) -> Iterator[Finding]:
    splits, zero = layout.splits(config), zero_stage(config)
    if splits["pp"] > 1 and zero > 1:
        cause = f"ZeRO stage {zero} cannot run on a pipeline of {splits['pp']} stages."
        yield Finding("error", (_ZERO, "stage"), cause, "Use ZeRO stage 0 or 1, or no pipeline.")
    for name in PARALLEL_KEYS:
        for path, size in stated_parallel_sizes(config, name).items():
            if size != splits[name]:
                cause = f"{dotted(path)} is {size}, but the sizes are checked for {splits[name]}."
                yield Finding("warning", path, cause, f"Make the file and --{name} agree.")
    mesh = count(config.get("data_parallel_size"))
    if mesh and layout.gpus and "sequence_parallel_size" in config and mesh * splits["cp"] != layout.gpus:
        cause = (
            f"data_parallel_size {mesh} × sequence_parallel_size {splits['cp']} is not {layout.gpus} GPUs."
        )
        yield Finding("error", ("data_parallel_size",), cause, "Change it, or leave it out.")

    if (autotp := count(lookup(config, *AUTOTP_KEY)) or 1) > 1 and layout.gpus:
        if layout.gpus % autotp:
            cause = f"autotp_size {autotp} does not divide {counted(layout.gpus, 'GPU')}."
            yield Finding("error", AUTOTP_KEY, cause, f"Use a multiple of {autotp}.")
        elif splits["tp"] == 1:
            cause = (
                f"With autotp_size {autotp}, DeepSpeed still counts every rank as data-parallel, although "
                f"each group of {autotp} ranks gets the same samples: "
                f"a step sees 1/{autotp} of train_batch_size."
            )
            yield Finding(
                "note", AUTOTP_KEY, cause, f"If your script passes DeepSpeed an mpu, add --tp {autotp}."
            )


def group_findings(config: dict[str, Any], sizes: Sizes) -> Iterator[Finding]:
    group = count(lookup(config, "dsbatch", "batch_norm_group"))
    if group and sizes.micro_batch % group:
        cause = f"Micro-batch {sizes.micro_batch} is not a multiple of dsbatch.batch_norm_group, {group}."
        yield Finding("error", ("dsbatch", "batch_norm_group"), cause, "Change one of them.")


def bubble_findings(config: dict[str, Any], sizes: Sizes, stages: int) -> Iterator[Finding]:
    """Warn of a large pipeline bubble: filling and draining take as long as `stages - 1` micro-batches."""
    bubble = (stages - 1) / (sizes.accumulation + stages - 1)
    if bubble > _MAX_BUBBLE:
        state = "take turns" if sizes.accumulation == 1 else "wait for each other"
        cause = (
            f"With {counted(sizes.accumulation, 'micro-batch')} per step, the {stages} stages {state}: "
            f"the pipeline bubble is {bubble:.0%} of the step time."
        )
        enough = 4 * (stages - 1)
        path = (ACCUMULATION_KEY,) if ACCUMULATION_KEY in config else first_size_key(config)
        yield Finding(
            "warning", path, cause, f"A smaller micro-batch with accumulation {enough} reduces it to 20%."
        )


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)
