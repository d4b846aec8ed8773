"""Hugging Face's Trainer: the values that it fills in, and the flags that must agree with the file."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from dsbatch.batch import SizeError, Sizes, solve
from dsbatch.job_files.deepspeed.schema import is_typed_section
from dsbatch.job_files.findings import Finding, Level, Offer
from dsbatch.job_files.sizes import (
    ACCUMULATION_KEY,
    GLOBAL_KEY,
    MICRO_KEY,
    SIZE_NAMES,
    first_size_key,
    stated_sizes,
)
from dsbatch.job_files.syntax.document import KeyPath, dotted, texts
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


def disagreement(
    config: dict[str, Any], flags: TrainerFlags, ranks: int | None, subject: str
) -> Finding | None:
    """The finding if the config's sizes are not the Trainer's. Its one offer sets keys to "auto".

    `subject` says where the Trainer's sizes come from, such as "the job gives".
    """
    given = dict(vars(flags))
    how = f"micro-batch {flags.micro_batch} × accumulation {flags.accumulation}"
    if ranks:
        given["global_batch"] = flags.micro_batch * flags.accumulation * ranks
        how = f"{given['global_batch']} = {how} × {counted(ranks, 'rank')}"
    stated = stated_sizes(config)
    shared = stated.keys() & given.keys()
    differing = [key for key, name in SIZE_NAMES.items() if name in shared and stated[name] != given[name]]
    to_auto: Offer = (*((key, "auto") for key in differing), *_adding_accumulation(config, flags))
    if differing:
        says = " and ".join(f"{key} {stated[SIZE_NAMES[key]]}" for key in differing)
        cause = f"The DeepSpeed config says {says}, but {subject} {how}. The Trainer stops when they differ."
        return Finding("error", (differing[0],), cause, "", offers=(to_auto,))
    if not to_auto:
        return None
    cause = f"The DeepSpeed config has no {ACCUMULATION_KEY}, "
    cause += f"so accelerate tells DeepSpeed 1, not {flags.accumulation}."
    # With both other keys in the config, that 1 breaks DeepSpeed's equation.
    level: Level = "error" if config.get(GLOBAL_KEY) and config.get(MICRO_KEY) else "warning"
    return Finding(level, (ACCUMULATION_KEY,), cause, "", offers=(to_auto,))


def flag_findings(config: dict[str, Any], flags: TrainerFlags, ranks: int) -> Iterator[Finding]:
    """The disagreement with the Trainer's flags on dsbatch's command line, and its fix in those flags."""
    if not (finding := disagreement(config, flags, ranks, "the Trainer's flags give")):
        return
    if finding.path[0] not in config:
        yield replace(finding, path=first_size_key(config), fix=f'Add "{ACCUMULATION_KEY}": "auto".')
        return
    offers = finding.offers
    fix = f'Set {" and ".join(key for key, _ in offers[0])} to "auto"'
    if sizes := completed_file_sizes(stated_sizes(config), flags, ranks):
        matching = TrainerFlags(sizes.micro_batch, sizes.accumulation)
        fix += f", or pass {matching} for the file's global batch of {sizes.global_batch}"
        if added := _adding_accumulation(config, matching):
            fix += f' and add "{ACCUMULATION_KEY}": "auto"'
        offers += (matching.as_offer() + added,)
    yield replace(finding, fix=f"{fix}.", offers=offers)


def _adding_accumulation(config: dict[str, Any], flags: TrainerFlags) -> Offer:
    """The offer that adds the accumulation's key, if the flags need it and the config lacks it."""
    return ((ACCUMULATION_KEY, "auto"),) if flags.accumulation > 1 and ACCUMULATION_KEY not in config else ()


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
