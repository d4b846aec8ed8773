"""Write sizes into a new config, or into a user's own."""

import json
import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any

from dsbatch.batch import SizeError, Sizes, data_parallel, micro_batch_choices, solve
from dsbatch.errors import DsbatchError
from dsbatch.jobs import accelerate, rules
from dsbatch.jobs.batch_rules import CUTS_KEY
from dsbatch.jobs.checking import check
from dsbatch.jobs.document import Document, KeyPath, lookup
from dsbatch.jobs.editing import with_values
from dsbatch.jobs.hjson_syntax import parse_hjson
from dsbatch.jobs.layout import PARALLEL_KEYS, Layout, count, stated_parallel_sizes
from dsbatch.jobs.norm_group import GROUP_KEY, ImpliedGroup
from dsbatch.jobs.sizes import (
    ACCUMULATION_KEY,
    GLOBAL_KEY,
    MICRO_KEY,
    SIZE_NAMES,
    is_left_to_auto,
    launched_sizes,
    size_keys,
    stated_sizes,
)
from dsbatch.jobs.trainer import TrainerFlags
from dsbatch.units import counted


@dataclass(frozen=True)
class Origin:
    """How the base config was launched, which the file itself does not record."""

    gpus: int | None = None
    flags: TrainerFlags | None = None


@dataclass(frozen=True)
class Generated:
    document: Document
    sizes: Sizes
    before: dict[str, int] = field(default_factory=dict)
    """The sizes of the base config, as far as they are known, with the keys of `Sizes.as_dict`."""
    warnings: list[str] = field(default_factory=list)
    is_for_trainer: bool = False
    """Whether the base leaves a size to the Trainer's flags."""


def new_config(layout: Layout, asked: dict[str, int]) -> Generated:
    """A config of just the three sizes. `asked` holds `solve`'s arguments."""
    sizes = solve(**layout.resolved({}), **asked)
    document = parse_hjson("config", json.dumps(size_keys(sizes), indent=2) + "\n")
    return Generated(document, sizes, warnings=_remaining_warnings(document, document, layout, None, ()))


def resized_config(
    base: Document,
    layout: Layout,
    asked: dict[str, int],
    origin: Origin,
    *,
    resolve_auto: bool = False,
    tolerated: Collection[KeyPath] = (),
) -> Generated:
    """`base` with sizes that are valid on `layout`. Sizes not in `asked` change as little as possible.

    Raises if `check` would find an error in the result. An error at a key in `tolerated` is only a warning,
    unless it is about the sizes or the layout.
    """
    if linked := accelerate.linked_file(base):
        raise DsbatchError(f"{base.name} leaves the sizes to {linked}. Give that file as --base.")
    part = accelerate.deepspeed_part(base)
    config, parallel = part.data, layout.resolved(part.data)
    before = _sizes_before(config, layout, replace(origin, gpus=origin.gpus or accelerate.processes(base)))
    implied = ImpliedGroup.of(config, before.get("micro_batch"))
    group = implied.size if implied and implied.is_certain else count(lookup(config, *GROUP_KEY))
    try:
        wanted = completed(asked, before, config, data_parallel(**parallel))
        sizes = _in_whole_groups(solve(**parallel, **wanted), wanted, group)
    except SizeError as error:
        raise with_learning_rates(error, base.name, config, before, asked) from error

    is_named = asked.keys() & {"micro_batch", "max_micro_batch"}
    if implied and not is_named and (refusal := implied.refusal_at(sizes.micro_batch)):
        raise DsbatchError(f"{base.name}: {refusal}")

    is_for_trainer = any(config.get(key) == "auto" for key in SIZE_NAMES)
    written = _keys_to_write(config, sizes, resolve_auto=resolve_auto)
    values = {(key,): size for key, size in written.items()} | _parallel_sizes_to_write(
        config, parallel, sizes
    )
    values |= implied.values_at(sizes.micro_batch) if implied else {}
    if root := accelerate.root_of(base):  # The only size that accelerate reads here is the accumulation.
        own = {ACCUMULATION_KEY, *base.data[root[0]]}
        values = {path: size for path, size in values.items() if path[0] in own}
    values = {(*root, *path): size for path, size in values.items()}
    document = with_values(base, values | accelerate.world_size_changes(base, parallel["gpus"]))

    flags = TrainerFlags(sizes.micro_batch, sizes.accumulation) if is_for_trainer else None
    warnings = _remaining_warnings(document, base, layout, flags, tolerated)
    warnings += _world_size_warnings(base.name, before, asked)
    warnings += batch_change(config, before.get("global_batch"), sizes.global_batch)
    if implied and (change := implied.change_at(sizes.micro_batch)):
        warnings.append(change)
    return Generated(document, sizes, before, warnings, is_for_trainer)


def batch_change(config: dict[str, Any], old: int | None, new: int) -> list[str]:
    """The advice on the learning rate of `config`, if the global batch changes."""
    if not old or old == new:
        return []
    advice = _learning_rate_advice(config, new / old)
    return [f"The global batch changes from {old} to {new}. To match it, {advice}."]


def world_size_error(launched: int, place: str, gpus: int, old_gpus: int | None) -> DsbatchError:
    """For a world size that `generate` cannot write, and that would change the global batch."""
    return DsbatchError(
        f"{place}: This launches {counted(launched, 'rank')}, which cannot be changed from here. Sizes for "
        f"{gpus} would then give another global batch, so nothing is written. Make the launch use "
        f"{counted(gpus, 'rank')} first, and run this again with --from-gpus {old_gpus or launched}."
    )


def _sizes_before(config: dict[str, Any], layout: Layout, origin: Origin) -> dict[str, int]:
    known = stated_sizes(config)
    if origin.flags:
        known = vars(origin.flags) | known
    if (
        config.get(GLOBAL_KEY) in (None, "auto")
        and "micro_batch" in known
        and config.get(ACCUMULATION_KEY) is None
    ):
        known.setdefault("accumulation", 1)
    if origin.gpus and known.keys() & {"global_batch", "micro_batch"} and not is_left_to_auto(config, known):
        # The earlier launch used the file's parallel sizes, or those of the flags where the file has none.
        own = {
            name: None for name in PARALLEL_KEYS if stated_parallel_sizes(config, name) or "dsbatch" in config
        }
        try:
            return solve(**replace(layout, gpus=origin.gpus, **own).resolved(config), **known).as_dict()
        except SizeError as error:
            cause = f"The file cannot have run on {counted(origin.gpus, 'GPU')}. {error.cause}"
            raise SizeError(cause, "Correct --from-gpus, or leave it out.") from error
    if len(known) == 3:
        ranks, rest = divmod(known["global_batch"], known["micro_batch"] * known["accumulation"])
        return known if rest else known | {"data_parallel": ranks}
    return known


def completed(
    asked: dict[str, int], before: dict[str, int], config: dict[str, Any], ranks: int
) -> dict[str, int]:
    """The arguments for `solve`: the sizes in `asked`, plus as many of the file's as determine the rest."""
    if {"micro_batch", "accumulation"} <= asked.keys():
        return asked
    total = asked.get("global_batch") or before.get("global_batch")
    if total is None:
        kept = before | asked
        if not {"micro_batch", "accumulation"} <= kept.keys():
            if any(config.get(key) is not None and name not in kept for key, name in SIZE_NAMES.items()):
                raise SizeError(
                    "The file does not say what its global batch is.",
                    "Give --global-batch, or the Trainer's current --per_device_train_batch_size and "
                    "--gradient_accumulation_steps with --from-gpus.",
                )
            return kept
        if "accumulation" in asked or not {"micro_batch", "accumulation"} <= before.keys():
            return kept
        total = before["micro_batch"] * before["accumulation"] * ranks
    if asked.keys() & {"micro_batch", "accumulation", "max_micro_batch"}:
        return {"global_batch": total} | asked
    # If the file has no micro-batch, the limit is the one that DeepSpeed would derive on these GPUs.
    implied = -(-before.get("global_batch", total) // (ranks * before.get("accumulation", 1)))
    return {"global_batch": total, "max_micro_batch": before.get("micro_batch", implied)}


def _in_whole_groups(sizes: Sizes, wanted: dict[str, int], group: int | None) -> Sizes:
    """Where the micro-batch is open, lower it to a multiple of BatchNorm's group."""
    if not group or "global_batch" not in wanted or wanted.keys() & {"micro_batch", "accumulation"}:
        return sizes
    choices = micro_batch_choices(sizes.per_rank, maximum=sizes.micro_batch, multiple_of=group)
    micro_batch = max(choices, default=sizes.micro_batch)
    return Sizes(micro_batch, sizes.per_rank // micro_batch, sizes.data_parallel)


def _keys_to_write(config: dict[str, Any], sizes: Sizes, *, resolve_auto: bool) -> dict[str, int]:
    """The batch keys that the file already has, plus the fewest others that determine these sizes."""
    values = size_keys(sizes)
    present = [key for key in values if config.get(key) is not None]
    if any(config[key] == "auto" for key in present):
        # Where the file has no accumulation, accelerate tells DeepSpeed 1, whatever the flag says.
        needed = [ACCUMULATION_KEY] if sizes.accumulation > 1 else []
        return {key: values[key] for key in (*present, *needed) if resolve_auto or config.get(key) != "auto"}
    # The accumulation comes last, as Lightning refuses a config that has it.
    absent = [key for key in (MICRO_KEY, GLOBAL_KEY, ACCUMULATION_KEY) if key not in present]
    for added in (keys for number in range(len(absent)) for keys in combinations(absent, number)):
        written = {key: values[key] for key in (*present, *added)}
        try:
            if launched_sizes(written, Layout(sizes.data_parallel)) == sizes:
                return written
        except SizeError:
            continue
    return values


def _parallel_sizes_to_write(
    config: dict[str, Any], parallel: dict[str, int], sizes: Sizes
) -> dict[KeyPath, int]:
    """The parallel sizes to update in the file. They must match the flags for the batch sizes to be valid."""
    values = {path: parallel[name] for name in PARALLEL_KEYS for path in stated_parallel_sizes(config, name)}
    if isinstance(config.get("dsbatch"), dict) and parallel["pp"] > 1:
        values["dsbatch", "stages"] = parallel["pp"]
    if "sequence_parallel_size" in config and "data_parallel_size" in config:
        values["data_parallel_size",] = sizes.data_parallel
    return values


def _remaining_warnings(
    document: Document,
    base: Document,
    layout: Layout,
    flags: TrainerFlags | None,
    tolerated: Collection[KeyPath],
) -> list[str]:
    """Raise if `check` would fail the document. Returns its other problems as warnings."""
    verdict = check(document, layout, flags)
    of_launch = rules.launch_findings(verdict.document.data, layout, flags, has_valid_sizes=True)[1]
    of_sizes = {CUTS_KEY, *((key,) for key in SIZE_NAMES)}
    of_sizes |= {finding.path for finding in of_launch if finding.level == "error"}
    # The one error about the whole file is its encoding, which an edit keeps.
    kept = {(), *tolerated} - of_sizes
    if errors := [finding for finding in verdict.errors if finding.path not in kept]:
        line_of = accelerate.deepspeed_part(base).line  # Nothing is written, so the user looks at the base.
        raise DsbatchError("\n".join(f"{base.name}:{line_of(each.path)}: {each.message}" for each in errors))
    return [
        f"{document.name}:{verdict.document.line(finding.path)}: {finding.message}"
        for finding in verdict.findings
        if finding.level != "note"
    ]


def _world_size_warnings(name: str, before: dict[str, int], asked: dict[str, int]) -> list[str]:
    """Warn of a size that depends on the world size, and cannot be kept without knowing the old one."""
    fix = "To keep its previous value, give the previous number of GPUs with --from-gpus."
    if "micro_batch" in before and "global_batch" not in before | asked:
        return [f"{name} holds only per-GPU sizes, so its global batch depends on the world size. {fix}"]
    if "global_batch" in before and "micro_batch" not in before and asked.keys() <= {"global_batch"}:
        return [f"{name} has no micro-batch of its own, so the micro-batch depends on the world size. {fix}"]
    return []


def with_learning_rates(
    error: SizeError, name: str, config: dict[str, Any], before: dict[str, int], asked: dict[str, int]
) -> SizeError:
    old, fix = before.get("global_batch"), error.fix
    if old and error.nearest and all(sizes.global_batch != old for sizes in error.nearest):
        if "global_batch" not in asked:
            fix += " So the global batch must change: choose it with --global-batch."
        for sizes in error.nearest:
            fix += f"\n  For {sizes.global_batch}, {_learning_rate_advice(config, sizes.global_batch / old)}."
    return SizeError(f"{name}: {error.cause}", fix, error.nearest)


def _learning_rate_advice(config: dict[str, Any], ratio: float) -> str:
    """Advice on the learning rate, by linear and by square-root scaling. The user chooses and applies one."""
    rates = (
        lookup(config, "optimizer", "params", "lr"),
        lookup(config, "scheduler", "params", "warmup_max_lr"),
    )
    rate = next((rate for rate in rates if type(rate) in (int, float) and 0 < rate < 1e6), None)
    lead = f"change the learning rate from {rate:g} to" if rate else "multiply the learning rate by"
    linear, root = (rate or 1) * ratio, (rate or 1) * math.sqrt(ratio)
    return f"{lead} {linear:.4g} (linear, for SGD) or {root:.4g} (square root, for Adam)"
