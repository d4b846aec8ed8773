"""Hugging Face's Trainer: the values that it fills in, and the flags that must agree with the file."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from dsbatch.batch import SizeError, Sizes, solve
from dsbatch.jobs.document import KeyPath, dotted, texts
from dsbatch.jobs.findings import Finding, Level, Offer
from dsbatch.jobs.schema import is_typed_section
from dsbatch.jobs.sizes import (
    ACCUMULATION_KEY,
    GLOBAL_KEY,
    MICRO_KEY,
    SIZE_NAMES,
    first_size_key,
    size_keys,
    stated_sizes,
)
from dsbatch.units import counted

_FILLED = {
    *SIZE_NAMES,
    "gradient_clipping",
    "fp16.enabled",
    "bf16.enabled",
    *(f"optimizer.params.{key}" for key in ("lr", "betas", "eps", "weight_decay")),
    *(f"scheduler.params.warmup_{key}" for key in ("min_lr", "max_lr", "num_steps")),
    "scheduler.params.total_num_steps",
    "zero_optimization.reduce_bucket_size",
    "zero_optimization.stage3_prefetch_bucket_size",
    "zero_optimization.stage3_param_persistence_threshold",
}
# Under these keys "auto" is not for the Trainer to fill in: DeepSpeed or dsbatch interprets it.
_OWN_AUTO = ("pipeline.stages", "zero_optimization.zenflow.", "data_types.keep_in_fp32_modules", "dsbatch.")
_MICRO_FLAG, _ACCUMULATION_FLAG = "--per_device_train_batch_size", "--gradient_accumulation_steps"


@dataclass(frozen=True)
class TrainerFlags:
    """The batch sizes in the Trainer's flags. The defaults are the Trainer's."""

    micro_batch: int = 8
    accumulation: int = 1

    @classmethod
    def given(cls, micro_batch: int | None, accumulation: int | None) -> "TrainerFlags | None":
        if micro_batch is None and accumulation is None:
            return None
        return cls(micro_batch or cls.micro_batch, accumulation or cls.accumulation)

    def after(self, offer: Offer) -> "TrainerFlags":
        """The flags with the offer's changes."""
        changes = dict(offer)
        return TrainerFlags(
            int(changes.get(_MICRO_FLAG, self.micro_batch)),
            int(changes.get(_ACCUMULATION_FLAG, self.accumulation)),
        )

    def as_offer(self) -> Offer:
        return (_MICRO_FLAG, self.micro_batch), (_ACCUMULATION_FLAG, self.accumulation)

    def __str__(self) -> str:
        return f"{_MICRO_FLAG} {self.micro_batch} {_ACCUMULATION_FLAG} {self.accumulation}"


def auto_paths(config: dict[str, Any]) -> list[KeyPath]:
    """The keys whose "auto" must be replaced with a real value before DeepSpeed gets the config."""
    return [path for path, text in texts(config) if text == "auto" and not dotted(path).startswith(_OWN_AUTO)]


def auto_findings(config: dict[str, Any]) -> Iterator[Finding]:
    paths = auto_paths(config)
    if filled := [path for path in paths if dotted(path) in _FILLED]:
        cause = f'"auto" is the value of {", ".join(map(dotted, filled))}.'
        fix = "The Hugging Face Trainer or accelerate must fill that in; plain DeepSpeed needs real values."
        yield Finding("note", filled[0], cause, fix)
    for path in paths:
        if dotted(path) not in _FILLED:
            cause = f'{dotted(path)} is "auto", which the Hugging Face Trainer does not fill in.'
            if is_typed_section(path[0]):
                yield Finding(
                    "note", path, cause, "DeepSpeed takes its default, unless your script gives one."
                )
            else:
                yield Finding("warning", path, cause, "Give a value, unless your script fills it in.")


def flag_findings(config: dict[str, Any], flags: TrainerFlags, ranks: int) -> Iterator[Finding]:
    theirs = Sizes(flags.micro_batch, flags.accumulation, ranks)
    stated = stated_sizes(config)
    differing = [key for key, size in size_keys(theirs).items() if stated.get(SIZE_NAMES[key], size) != size]
    if differing:
        says = " and ".join(f"{key} {stated[SIZE_NAMES[key]]}" for key in differing)
        gives = " and ".join(str(size_keys(theirs)[key]) for key in differing)
        ours, on_ranks = completed_file_sizes(stated, flags, ranks), f"on {counted(ranks, 'rank')}"
        cause = f"The file says {says}, but the Trainer's flags give {gives}"
        if GLOBAL_KEY in differing:
            cause += f": {flags} {on_ranks}"
        elif ours and ours.global_batch != theirs.global_batch:
            cause += f": global batch {ours.global_batch} against {theirs.global_batch} {on_ranks}"
        cause += ". The Trainer stops when they differ."
        to_auto = [*differing, *_missing_accumulation(config, flags)]
        fix = f'Set {" and ".join(to_auto)} to "auto"'
        offers: list[Offer] = [tuple((key, "auto") for key in to_auto)]
        if ours:
            matching = TrainerFlags(ours.micro_batch, ours.accumulation)
            added = _missing_accumulation(config, matching)
            fix += f", or pass {matching} for the file's global batch of {ours.global_batch}"
            fix += f' and add "{ACCUMULATION_KEY}": "auto"' * len(added)
            offers.append((*matching.as_offer(), *((key, "auto") for key in added)))
        yield Finding("error", (differing[0],), cause, f"{fix}.", offers=tuple(offers))
    elif _missing_accumulation(config, flags):
        cause = (
            f"The file has no {ACCUMULATION_KEY}, so accelerate tells DeepSpeed 1, not {flags.accumulation}."
        )
        # With both other keys in the config, that 1 breaks DeepSpeed's equation.
        level: Level = "error" if config.get(GLOBAL_KEY) and config.get(MICRO_KEY) else "warning"
        fix = f'Add "{ACCUMULATION_KEY}": "auto".'
        yield Finding(level, first_size_key(config), cause, fix, offers=(((ACCUMULATION_KEY, "auto"),),))


def _missing_accumulation(config: dict[str, Any], flags: TrainerFlags) -> list[str]:
    """The accumulation's key, if the flags need it and the config lacks it."""
    return [ACCUMULATION_KEY] if flags.accumulation > 1 and ACCUMULATION_KEY not in config else []


def completed_file_sizes(stated: dict[str, int], flags: TrainerFlags, ranks: int) -> Sizes | None:
    """The file's sizes, with the missing ones chosen to be as close to the Trainer's flags as possible."""
    if "global_batch" not in stated:
        stated = vars(flags) | stated
    elif len(stated) == 1:
        stated = stated | {"max_micro_batch": flags.micro_batch}
    try:
        return solve(ranks, **stated)
    except SizeError:
        return None
