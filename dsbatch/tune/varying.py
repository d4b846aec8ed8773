"""Building the search space from the `--vary` options."""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from dsbatch.batch import MAX_SIZE
from dsbatch.errors import DsbatchError, UnreadableError, did_you_mean, nearest_word
from dsbatch.job_files.deepspeed.rules import UNSCALED_FP16
from dsbatch.job_files.megatron.arguments import GLOBAL, MICRO, PP, SEQUENCE, TP
from dsbatch.job_files.recognition import open_megatron_script, recognised, unsupported
from dsbatch.job_files.sizes import ACCUMULATION_KEY, GLOBAL_KEY, MICRO_KEY
from dsbatch.job_files.syntax.reading import is_script, read_document
from dsbatch.job_files.tools.job import ToolJob
from dsbatch.tune.command import as_argument
from dsbatch.tune.logs import RECORDABLE_RANGE, is_recordable
from dsbatch.tune.space import Axis, Point, Space
from dsbatch.tune.targets.base import Request, Setup, Target

ROLES = ("global_batch", "zero_stage", "buckets", "tp", "pp", "seq_length", "overlap", "workers")
_ALIASES = {GLOBAL: "global_batch", MICRO: "micro_batch", TP: "tp", PP: "pp", SEQUENCE: "seq_length"}
_ALIASES |= {GLOBAL_KEY: "global_batch", MICRO_KEY: "micro_batch", ACCUMULATION_KEY: "accumulation"}
_COUNTED = ("global_batch", "micro_batch", "tp", "pp", "seq_length", "buckets")
_TUNED_FLAGS = ("num-workers", "ddp-bucket-size", "overlap-param-gather")
_MAX_COMBINATIONS, _MAX_EXPLAINED = 20_000, 30


def target_of(request: Request) -> Target:
    if _is_megatron_script(request):
        open_megatron_script(request.file, request.environment)
        from dsbatch.tune.targets.megatron_script import MegatronScript

        return MegatronScript(request)
    if request.file.endswith(".py") or request.metric == "mmengine":
        from dsbatch.tune.targets.mmengine_config import MMEngineConfig

        return MMEngineConfig(request)
    from dsbatch.tune.targets.deepspeed_config import DeepSpeedConfig

    if Path(request.file).is_file():  # A pipe can be read only once.
        job = recognised(read_document(request.file))
        if isinstance(job, ToolJob) and not job.tool.extends_deepspeed:
            raise unsupported(job)
    return DeepSpeedConfig(request)


def _is_megatron_script(request: Request) -> bool:
    return is_script(request.file) and not request.file.endswith(".py")


def placeholder_values(target: Target, axes: Sequence[Axis], point: Point) -> dict[str, Any]:
    """The values of the settings that the command has placeholders for."""
    names = ((name, axis) for axis in axes for name in (axis.key, axis.role))
    return {name: point.value(axis) for name, axis in names if target.request.command.uses(name)}


def setup_of(target: Target, axes: Sequence[Axis], point: Point) -> Setup:
    return target.setup(point, placeholder_values(target, axes, point))


def space_of(target: Target, varied: Sequence[str], budget_bytes: int | None) -> Space:
    """Build the search space. Each of `varied` is `key=a,b,c`, or one of `ROLES` for its default values."""
    own = Point(target.own.micro_batch, target.own.global_batch)
    lists: dict[str, list[int]] = {"micro_batch": [], "global_batch": []}
    found: dict[str, Axis] = {}
    asked: list[tuple[str, Point]] = []
    for text in varied:
        key, role, values = _parsed(text)
        if role in lists:
            asked += [(f"{key} {value}", replace(own, **{role: value})) for value in values]
            lists[role] += values or [2 * own.global_batch, 4 * own.global_batch]
        else:
            for axis in _axes(target, key, role, values):
                found[axis.key] = axis
                asked += [(f"{key} {as_argument(value)}", own.at(axis, value)) for value in values]
    axes, totals = list(found.values()), sorted({own.global_batch, *lists["global_batch"]})
    if math.prod(len(axis.values) for axis in axes) * len(totals) > _MAX_COMBINATIONS:
        raise UnreadableError(f"--vary gives over {_MAX_COMBINATIONS:,} combinations. Shorten the lists.")
    target.request.command.check_spelling([*found, *(axis.role for axis in axes if axis.role)])

    is_unscaled = _fp16_exclusion(target, axes, own)
    group = None if lists["micro_batch"] else target.implied_group()
    changes_loss = _negatives_exclusion(target, axes, lists)

    def exclusion(point: Point) -> str | None:
        changes_groups = group.refusal_at(point.micro_batch) if group else None
        return is_unscaled(point) or changes_loss(point) or changes_groups

    def validate(point: Point) -> None:
        if cause := exclusion(point):
            raise DsbatchError(cause)
        setup_of(target, axes, point)

    @cache
    def accepted(given: Point) -> Point | None:
        point = target.without_ineffective_settings(given)
        try:
            validate(point)
        except DsbatchError:
            return None
        return point

    space = Space(
        own,
        axes,
        totals,
        lists["micro_batch"],
        accepted,
        target.smallest_tp_pp_first,
        lambda point: not budget_bytes or target.may_fit(point, budget_bytes),
        exclusion,
    )
    for name, point in asked[:_MAX_EXPLAINED]:
        sizes = [] if point.micro_batch != own.micro_batch else space.micro_batches(point.global_batch)
        try:
            if not any(accepted(replace(point, micro_batch=size)) for size in sizes):
                validate(point)
        except DsbatchError as error:
            target.notes.append(f"{name} is not valid with your other settings. {error}")
    return space


def _fp16_exclusion(target: Target, axes: Sequence[Axis], own: Point) -> Callable[[Point], str | None]:
    """A function that excludes points with fp16 at ZeRO 0.

    If the user's own job has that and no varied setting avoids it, nothing is excluded and a note is added.
    """

    def is_unscaled(point: Point) -> bool:
        with suppress(DsbatchError):  # Such a point is not valid, which `setup` will say.
            return target.leaves_fp16_unscaled(point, placeholder_values(target, axes, point))
        return False

    if is_unscaled(own) and all(is_unscaled(own.at(axis, value)) for axis in axes for value in axis.values):
        target.notes.append(f"{UNSCALED_FP16} Use ZeRO stage 1 or bf16, or add --vary zero_stage.")
        return lambda _: None
    return lambda point: UNSCALED_FP16 if is_unscaled(point) else None


def _negatives_exclusion(
    target: Target, axes: Sequence[Axis], lists: Mapping[str, list[int]]
) -> Callable[[Point], str | None]:
    """A function that excludes points that change a contrastive loss, unless the user has listed them."""
    if not (negatives := target.negatives()):
        return lambda _: None
    lead = negatives.explanation
    if lists["micro_batch"]:
        target.notes.append(f"{lead} So each of the listed micro-batches trains with another loss.")
        return lambda _: None
    if not axes and not lists["global_batch"]:
        raise DsbatchError(
            f"{lead} So any other micro-batch would change its loss. Tune other settings with --vary, or "
            "list the sizes that you accept with --micro-batches."
        )
    target.notes.append(f"{lead} So only the sizes that keep its loss are tried.")

    def change(point: Point) -> str | None:
        with suppress(DsbatchError):  # Such a point is not valid, which `setup` will say.
            return negatives.change(target.own.as_dict(), setup_of(target, axes, point).sizes)
        return None

    return change


def _parsed(text: str) -> tuple[str, str, list[Any]]:
    key, sign, listed = text.partition("=")
    name = key.lstrip("-").replace("-", "_")
    role = _ALIASES.get(name) or _ALIASES.get(name.replace("_", "-"), name)
    if role == "accumulation":
        raise UnreadableError(
            "The accumulation is derived from the other sizes. Vary micro_batch or global_batch."
        )
    role = role if role in (*ROLES, "micro_batch") else ""
    words = [word.strip() for word in listed.split(",")] if sign else []
    if (
        not re.fullmatch(r"-{0,2}\w[\w-]*(\.[\w-]+){0,8}", key, re.ASCII)
        or not all(words)
        or len(words) > 1000
    ):
        raise UnreadableError(f"--vary {text[:80]} cannot be read. Write it like key=a,b,c.")
    if not words and role not in ROLES:
        raise UnreadableError(f"--vary {key} needs values, like {key}=a,b,c. {did_you_mean(name, ROLES)}")
    for word in words:
        if re.fullmatch(r"-?[0-9]+(\.[0-9]*)?([eE][-+]?[0-9]+)?", word) and not is_recordable(word):
            raise UnreadableError(
                f"--vary {key}={word[:40]}{'…' * (len(word) > 40)} is out of the range that a study can "
                f"record. Give a number that is {RECORDABLE_RANGE}."
            )
    values = list(dict.fromkeys(map(_value, words)))
    if role in _COUNTED and not all(type(value) is int and 0 < value <= MAX_SIZE for value in values):
        raise UnreadableError(f"--vary {key} takes whole numbers from 1 up, like {key}=2,4,8.")
    return key, role, values


def _value(word: str) -> Any:
    with suppress(ValueError, OverflowError, RecursionError):
        value = json.loads(word.lower(), parse_constant=str)
        if isinstance(value, float):
            return int(value) if value == int(value) else value
        if isinstance(value, int):
            return value
    return word


def _axes(target: Target, key: str, role: str, values: list[Any]) -> list[Axis]:
    command = target.request.command
    placeholder = next((name for name in (key, role) if name and command.uses(name)), None)
    if placeholder and role not in ("tp", "pp") and not (role and target.smallest_tp_pp_first):
        if not values:
            raise UnreadableError(f"Give the values for {{{placeholder}}}, yours first: --vary {key}=a,b,c.")
        axes = [Axis(placeholder, (), values[0])]
    else:
        axes = target.axes(role) if role else [target.axis(key)]
        if not role and axes[0].own is None and _is_megatron_script(target.request):
            _check_new_flag(target, key, axes[0].key)
    if not axes:
        raise UnreadableError(
            f"{target.request.file} has no setting for {key}. "
            f"Put {{{role}}} in the command, and give --vary {role}=a,b,c with your own value first."
        )
    return [_completed(axis._replace(role=role), values or list(axis.values)) for axis in axes]


def _check_new_flag(target: Target, key: str, flag: str) -> None:
    """Raise if a flag that the script lacks looks misspelt. dsbatch knows only some of Megatron's flags."""
    from dsbatch.job_files.megatron.known_flags import KNOWN_FLAGS

    written = re.findall(r"--(\w[\w-]*)", target.source.decode(errors="replace"))
    names = (*KNOWN_FLAGS, *_TUNED_FLAGS, *written, *ROLES, "micro_batch")
    known = {name.replace("_", "-"): name for name in names}
    if flag in known:
        return
    if not key.startswith("--") and (near := nearest_word(flag, known, 0.8)):
        raise UnreadableError(
            f'{target.request.file} has no flag --{flag}. Did you mean "{known[near]}"? '
            f"If the name is right, give it with its dashes: --vary=--{flag}=a,b."
        )
    target.notes.append(
        f"{target.request.file} has no flag --{flag}, so the trials add it. Check that Megatron accepts it."
    )


def _completed(axis: Axis, values: list[Any]) -> Axis:
    """The axis with these values and the user's own, which is listed once however it is spelt."""
    own = _value(axis.own) if isinstance(axis.own, str) else axis.own
    own = False if own is None and False in values and True in values and "." not in axis.key else own
    others = [value for value in values if value != own and as_argument(value) != as_argument(own)]
    is_ordered = all(type(value) in (int, float) for value in (own, *others))
    return axis._replace(own=own, values=tuple(sorted([own, *others]) if is_ordered else [own, *others]))
