"""Write new sizes into a launch script, or generate the flags for a new script."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from dsbatch.batch import SizeError, Sizes, data_parallel, divisors, solve
from dsbatch.errors import DsbatchError
from dsbatch.jobs.document import KeyPath
from dsbatch.jobs.findings import GPUS, Finding, Setting
from dsbatch.jobs.generating import batch_change, completed, with_learning_rates, world_size_error
from dsbatch.jobs.layout import Layout
from dsbatch.jobs.megatron.arguments import GLOBAL, MICRO, PP, SCHEDULE, TP, Arguments
from dsbatch.jobs.megatron.checking import check_script, given_by, model_findings
from dsbatch.jobs.megatron.offers import findings_of
from dsbatch.jobs.megatron.rules import layout_errors, sizes_of
from dsbatch.jobs.megatron.rules.batches import global_batch_of
from dsbatch.jobs.megatron.script import Script
from dsbatch.jobs.negatives import keeping_the_loss
from dsbatch.jobs.scripts.launched_size import launched_size
from dsbatch.jobs.scripts.resizing import resized
from dsbatch.jobs.shell.text import Mark
from dsbatch.jobs.sizes import size_keys
from dsbatch.jobs.values import UnknownError, size_of


@dataclass(frozen=True)
class GeneratedScript:
    script: Script
    sizes: Sizes
    before: dict[str, int]
    """The original sizes, with the keys of `Sizes.as_dict` and `tp`, `pp` and `cp`."""
    after: dict[str, int]
    warnings: list[str]


def new_flags(layout: Layout, sizes: Sizes) -> list[str]:
    flags = {TP: layout.tp or 1, PP: layout.pp or 1}
    flags |= {"context-parallel-size": layout.cp} if layout.cp and layout.cp > 1 else {}
    flags |= {MICRO: sizes.micro_batch, GLOBAL: sizes.global_batch}
    return [word for flag, size in flags.items() for word in (f"--{flag}", str(size))]


def resized_script(
    script: Script, layout: Layout, asked: dict[str, int], from_gpus: int | None, per_node: int | None = None
) -> GeneratedScript:
    """The script with sizes that are valid on `layout`. Those not in `asked` change as little as possible."""
    old = script.arguments.changed({GPUS: from_gpus} if from_gpus else {})
    given = given_by(layout, old)
    arguments, before = old.changed(given), sizes_before(old)
    try:
        for flag, name in ((MICRO, "micro_batch"), (GLOBAL, "global_batch")):
            if name not in asked and flag in old.values:
                old.needed(flag)
        ranks = _data_parallel(script, arguments)
        sizes = _chosen(arguments, completed(asked, before, {}, ranks))
    except UnknownError as error:
        raise unknown_size(script, error) from error
    except SizeError as error:
        raise with_learning_rates(error, script.name, _learning_rate(old), before, asked) from error
    sizes, of_loss = keeping_the_loss(script.negatives, before, sizes, asked)
    gpus, splits = arguments.number(GPUS), {flag: size for flag, size in given.items() if flag != GPUS}
    edited, warnings = rewritten(script, gpus, splits, sizes, per_node=per_node)
    check_world_size(edited, gpus, sizes, old)
    for finding, mark in check_script(edited, Layout(gpus)).findings:
        if finding.level == "error":
            raise _refusal(finding, mark)
    unchecked = {*model_findings(arguments)} - {*model_findings(old)}
    warnings += sorted(finding.message for finding in unchecked)
    if script.fork.resize_warning and old.values.get(GPUS) != (str(gpus),):
        warnings.append(script.fork.resize_warning)
    warnings += of_loss + global_batch_warnings(old, sizes)
    after = {name: size for name, size in arguments.parallel.items() if name != "gpus"}
    return GeneratedScript(edited, sizes, before, sizes.as_dict() | after, warnings)


def rewritten(
    script: Script,
    gpus: int,
    settings: Mapping[str, Setting],
    sizes: Sizes,
    keys: Mapping[KeyPath, int] | None = None,
    *,
    per_node: int | None = None,
    is_new_run: bool = False,
) -> tuple[Script, list[str]]:
    """The script with this world size, these sizes and other settings, and warnings for the user.

    The checkpoint folder of a new run may be named after its sizes. Any other run would lose its checkpoints.
    """
    own = script.arguments.values
    flags = {
        flag: value
        for flag, value in settings.items()
        if flag in own or value != 1 or value is True or not flag.endswith("parallel-size")
    }
    flags |= batch_flags(script.arguments, sizes)
    if layout_errors(wanted := script.arguments.changed({**flags, GPUS: gpus})):
        raise _first_error(script, wanted)
    in_json = {(key,): size for key, size in size_keys(sizes).items()} | {**(keys or {})}
    following = _checkpoint_flags(script) if is_new_run else []
    edited, warnings = resized(script, gpus, _as_written(script, flags), in_json, per_node, following)
    findings = check_script(edited, Layout(gpus)).findings
    return edited, warnings + [
        f"{mark.file}:{mark.line}: {each.message}"
        for each, mark in findings
        if each.level != "note" and each.path != (GPUS,)
    ]


def _checkpoint_flags(script: Script) -> list[str]:
    """The flags that name the run's own checkpoints, and not those that it starts from."""
    paths = {name: script.flags[name].value.chars for name in ("save", "load") if name in script.flags}
    return ["output-dir", *(name for name, path in paths.items() if path == paths.get("save"))]


def check_world_size(edited: Script, gpus: int, sizes: Sizes, old: Arguments) -> None:
    """Raise if the script still launches another world size, at which it has another global batch."""
    if not (launched := launched_size(edited)) or launched[0] == gpus:
        return
    if sizes_before(edited.arguments.changed({GPUS: launched[0]})).get("global_batch") != sizes.global_batch:
        old_gpus = size_of(old.word(GPUS)) if old.values.get(GPUS) else None
        raise world_size_error(*launched, gpus, old_gpus)


def global_batch_warnings(old: Arguments, sizes: Sizes) -> list[str]:
    """What the user must know if `sizes` have another global batch than the flags."""
    warnings = batch_change(_learning_rate(old), sizes_before(old).get("global_batch"), sizes.global_batch)
    if warnings and old.values.get("train-iters"):
        warnings.append(
            f"{old.fork.spelled('train-iters')} counts steps, so the run now sees another number of samples."
        )
    return warnings


def _as_written(script: Script, flags: Mapping[str, Setting]) -> dict[str, Setting]:
    """The flags in the fork's own names and words, without those that its defaults already give."""
    fork, own = script.fork, script.arguments
    names = {flag: fork.own_names.get(flag, flag) for flag in flags}
    return {
        names[flag]: fork.written(names[flag], value, script.given)
        for flag, value in flags.items()
        if names[flag] in script.flags or own.changed({flag: value}).values != own.values
    }


def _refusal(finding: Finding, mark: Mark) -> DsbatchError:
    return DsbatchError(f"{mark.file}:{mark.line}: {finding.message}")


def _first_error(script: Script, arguments: Arguments) -> DsbatchError:
    finding = next(each for each in findings_of(arguments) if each.level == "error")
    return _refusal(finding, script.mark_of(finding.path[0]))


def _data_parallel(script: Script, arguments: Arguments) -> int:
    try:
        return data_parallel(**arguments.parallel)
    except SizeError as error:
        raise _first_error(script, arguments) from error


def batch_flags(arguments: Arguments, sizes: Sizes) -> dict[str, int]:
    with suppress(UnknownError):
        if GLOBAL not in arguments.values and (derived := global_batch_of(arguments)):
            return {MICRO: sizes.micro_batch} | (
                {GLOBAL: sizes.global_batch} if derived != sizes.global_batch else {}
            )
    needs_total = GLOBAL in arguments.values or (sizes.accumulation > 1 and SCHEDULE not in arguments.values)
    return {MICRO: sizes.micro_batch} | ({GLOBAL: sizes.global_batch} if needs_total else {})


def sizes_before(arguments: Arguments) -> dict[str, int]:
    known = {}
    for name, flag in (
        ("micro_batch", MICRO),
        ("global_batch", GLOBAL),
        ("tp", TP),
        ("pp", PP),
        ("cp", arguments.cp_flag),
    ):
        with suppress(UnknownError):
            known[name] = arguments.number(flag, int(len(name) == 2))
    with suppress(UnknownError, SizeError):
        known["global_batch"] = global_batch_of(arguments)
        known |= sizes_of(arguments).as_dict()
    if GLOBAL not in arguments.values and not known.get("accumulation") and not known.get("global_batch"):
        known["accumulation"] = 1
    return {name: size for name, size in known.items() if size}


def unknown_size(script: Script, error: UnknownError) -> DsbatchError:
    name = error.args[0]
    cause, fix = script.why_unknown(name)
    if script.arguments.values.get(name) is not None:
        cause, fix = f"--{name} is not a whole number from 1 up.", "Fix it first."
    return DsbatchError(f"{script.name}:{script.mark_of(name).line}: {cause} {fix}")


def _chosen(arguments: Arguments, wanted: dict[str, int]) -> Sizes:
    """Solve for the sizes. If the micro-batch is free, take the largest that Megatron's rules allow.

    A batch-size ramp-up or virtual pipeline stages can rule out the one that `solve` picks.
    """
    try:
        first = solve(**arguments.parallel, **{name: size for name, size in wanted.items() if len(name) > 2})
    except SizeError as error:
        raise _with_working_fix(error, arguments, wanted) from error
    smaller = (
        [size for size in divisors(first.per_rank) if size <= first.micro_batch]
        if "max_micro_batch" in wanted
        else []
    )
    for size in reversed(smaller):
        sizes = replace(first, micro_batch=size, accumulation=first.per_rank // size)
        if not layout_errors(arguments.changed(batch_flags(arguments, sizes))):
            return sizes
    return first


def _with_working_fix(error: SizeError, arguments: Arguments, wanted: dict[str, int]) -> SizeError:
    """`solve` knows only the arithmetic, so Megatron's other rules may refuse the sizes that it names."""
    micro_batch = wanted.get("micro_batch") or wanted.get("max_micro_batch")
    if micro_batch and "global_batch" in wanted and "accumulation" not in wanted:
        for each in findings_of(arguments.changed({MICRO: micro_batch, GLOBAL: wanted["global_batch"]})):
            if (each.level, each.path) == ("error", (GLOBAL,)):
                return SizeError(error.cause, each.fix, each.nearest)
    return error


def _learning_rate(arguments: Arguments) -> dict[str, object]:
    """The learning rate, at the place that it has in a DeepSpeed config."""
    with suppress(UnknownError, ValueError):
        return {"optimizer": {"params": {"lr": float(arguments.word("lr"))}}}
    return {}
