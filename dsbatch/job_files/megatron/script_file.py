"""A Megatron launch script as a `JobFile`, and the flags for a new script."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

from dsbatch.batch import SizeError, Sizes, data_parallel
from dsbatch.errors import DsbatchError
from dsbatch.job_files.findings import GPUS, Placed, Setting, located
from dsbatch.job_files.job_file import Changes, JobFile, Resized, ResizeRequest, check, summary_for
from dsbatch.job_files.layout import PARALLEL_KEYS, Layout
from dsbatch.job_files.megatron.arguments import GLOBAL, MICRO, NUMBERS, PP, SCHEDULE, TP, Arguments
from dsbatch.job_files.megatron.checking import given_by, model_findings, script_findings, unknown_flags
from dsbatch.job_files.megatron.offers import findings_of
from dsbatch.job_files.megatron.rules import layout_errors, sizes_of
from dsbatch.job_files.megatron.rules.batches import global_batch_of
from dsbatch.job_files.megatron.script import Script
from dsbatch.job_files.negatives import Negatives
from dsbatch.job_files.resizing import batch_change, world_size_error
from dsbatch.job_files.scripts.embedded import inputs_of
from dsbatch.job_files.scripts.launched_size import launched_size
from dsbatch.job_files.scripts.resizing import resized as resized_launch
from dsbatch.job_files.sizes import size_keys
from dsbatch.job_files.syntax.document import KeyPath
from dsbatch.job_files.syntax.values import UnknownError, size_of


class MegatronFile(JobFile):
    source: Script
    reported_splits = tuple(PARALLEL_KEYS)

    def __init__(self, script: Script, *, is_new_run: bool = False) -> None:
        """Only a new run's checkpoint folder may change with the sizes: others would lose checkpoints."""
        super().__init__(script)
        self._is_new_run = is_new_run

    def arguments(self, layout: Layout, from_gpus: int | None = None) -> Arguments:
        """The script's flags, overridden by the sizes on dsbatch's command line."""
        layout = replace(layout, gpus=layout.gpus or from_gpus)
        return self.source.arguments.changed(given_by(layout, self.source.arguments))

    def sizes(self, layout: Layout) -> Sizes:
        return sizes_of(self.arguments(layout))

    def findings(self, layout: Layout) -> list[Placed]:
        return script_findings(self.source, given_by(layout, self.source.arguments))

    def summary(self, layout: Layout, sizes: Sizes | None) -> tuple[str, bool]:
        arguments = self.arguments(layout)
        is_complete = bool(sizes) and not unknown_flags(arguments) and not arguments.is_open
        parallel = arguments.parallel if sizes else {}
        return summary_for(_dialect(arguments), sizes, parallel, is_complete=is_complete), is_complete

    def json_fields(self, layout: Layout, sizes: dict[str, int] | None) -> dict[str, Any]:
        arguments = self.arguments(layout)
        return {"megatron": _dialect(arguments), "sizes": sizes, "values": _values(self.source, arguments)}

    def inputs(self) -> Collection[str]:
        return inputs_of(self.source)

    def negatives(self) -> Negatives | None:
        return self.source.negatives

    def learning_rate(self) -> float | None:
        return _learning_rate(self.source.arguments)

    def sizes_before(self, request: ResizeRequest) -> dict[str, int]:
        old = self._old_arguments(request)
        for flag, name in ((MICRO, "micro_batch"), (GLOBAL, "global_batch")):
            if name not in request.sizes and flag in old.values:
                old.needed(flag)
        return known_sizes(old)

    def parallel_sizes(self, request: ResizeRequest) -> dict[str, int]:
        arguments = self._new_arguments(request)
        try:
            data_parallel(**arguments.parallel)
        except SizeError as error:
            raise self._first_error(arguments) from error
        return arguments.parallel

    def allows(self, request: ResizeRequest, sizes: Sizes) -> bool:
        """A batch-size ramp-up or virtual pipeline stages can rule out a micro-batch."""
        arguments = self._new_arguments(request)
        return not layout_errors(arguments.changed(batch_flags(arguments, sizes)))

    def changes_for(self, request: ResizeRequest, sizes: Sizes) -> Changes:
        return given_by(replace(request.layout, gpus=None), self.source.arguments)

    def edited(
        self, request: ResizeRequest, sizes: Sizes, changes: Changes
    ) -> tuple["MegatronFile", list[str]]:
        """The batch sizes need not be in `changes`. A dotted key is one of the script's DeepSpeed JSON."""
        script = self.source
        gpus = self._new_arguments(request).number(GPUS)
        flags: dict[str, Setting] = {}
        json_values: dict[KeyPath, Any] = {(key,): size for key, size in size_keys(sizes).items()}
        for key, value in changes.items():
            is_default = key.endswith("parallel-size") and value == 1 and value is not True
            if "." in key:
                json_values[tuple(key.split("."))] = value
            elif key in script.arguments.values or not is_default:
                flags[key] = value
        flags |= batch_flags(script.arguments, sizes)
        if layout_errors(wanted := script.arguments.changed({**flags, GPUS: gpus})):
            raise self._first_error(wanted)
        following = _checkpoint_flags(script) if self._is_new_run else []
        script, warnings = resized_launch(
            script, gpus, _as_written(script, flags), json_values, request.per_node, following
        )
        edited = MegatronFile(script)
        return edited, warnings + check(edited, Layout(gpus)).warnings

    def reviewed(self, request: ResizeRequest, resized: Resized, advice: list[str]) -> list[str]:
        assert isinstance(resized.job, MegatronFile)
        old = self._old_arguments(request)
        new = self._new_arguments(request)
        gpus = new.number(GPUS)
        check_world_size(resized.job.source, gpus, resized.sizes, old)
        if errors := check(resized.job, Layout(gpus)).errors:
            raise DsbatchError(located(*errors[0]))
        unchecked = {*model_findings(new)} - {*model_findings(old)}
        warnings = resized.warnings + sorted(finding.message for finding in unchecked)
        if old.fork.resize_warning and old.values.get(GPUS) != (str(gpus),):
            warnings.append(old.fork.resize_warning)
        return warnings + advice + _train_iters_warnings(old, resized.sizes)

    def with_working_fix(self, request: ResizeRequest, error: SizeError, wanted: dict[str, int]) -> SizeError:
        micro_batch = wanted.get("micro_batch") or wanted.get("max_micro_batch")
        if micro_batch and "global_batch" in wanted and "accumulation" not in wanted:
            flags = {MICRO: micro_batch, GLOBAL: wanted["global_batch"]}
            for finding in findings_of(self._new_arguments(request).changed(flags)):
                if (finding.level, finding.path) == ("error", (GLOBAL,)):
                    return SizeError(error.cause, finding.fix, finding.nearest)
        return error

    def unknown_size(self, key: str) -> DsbatchError:
        cause, fix = self.source.why_unknown(key)
        if self.source.arguments.values.get(key) is not None:
            cause, fix = f"--{key} is not a whole number from 1 up.", "Fix it first."
        return DsbatchError(f"{self.name}:{self.source.mark_of(key).line}: {cause} {fix}")

    def _old_arguments(self, request: ResizeRequest) -> Arguments:
        return self.arguments(Layout(request.from_gpus))

    def _new_arguments(self, request: ResizeRequest) -> Arguments:
        return self.arguments(request.layout, request.from_gpus)

    def _first_error(self, arguments: Arguments) -> DsbatchError:
        error = next(finding for finding in findings_of(arguments) if finding.level == "error")
        return DsbatchError(located(error, self.source.mark_of(error.path[0])))


def new_flags(layout: Layout, sizes: Sizes) -> list[str]:
    flags = {TP: layout.tp or 1, PP: layout.pp or 1}
    flags |= {"context-parallel-size": layout.cp} if layout.cp and layout.cp > 1 else {}
    flags |= {MICRO: sizes.micro_batch, GLOBAL: sizes.global_batch}
    return [word for flag, size in flags.items() for word in (f"--{flag}", str(size))]


def batch_flags(arguments: Arguments, sizes: Sizes) -> dict[str, int]:
    needs_total = GLOBAL in arguments.values or (sizes.accumulation > 1 and SCHEDULE not in arguments.values)
    with suppress(UnknownError):
        if GLOBAL not in arguments.values and (derived := global_batch_of(arguments)):
            needs_total = derived != sizes.global_batch
    return {MICRO: sizes.micro_batch} | ({GLOBAL: sizes.global_batch} if needs_total else {})


def known_sizes(arguments: Arguments) -> dict[str, int]:
    known = {}
    flags = {"micro_batch": MICRO, "global_batch": GLOBAL, "tp": TP, "pp": PP, "cp": arguments.cp_flag}
    for name, flag in flags.items():
        with suppress(UnknownError):
            known[name] = arguments.number(flag, 1 if name in PARALLEL_KEYS else 0)
    with suppress(UnknownError, SizeError):
        known["global_batch"] = global_batch_of(arguments)
        known |= sizes_of(arguments).as_dict()
    if GLOBAL not in arguments.values and not known.get("accumulation") and not known.get("global_batch"):
        known["accumulation"] = 1
    return {name: size for name, size in known.items() if size}


def check_world_size(edited: Script, gpus: int, sizes: Sizes, old: Arguments) -> None:
    """Raise if the script still launches another world size, at which it has another global batch."""
    if not (launched := launched_size(edited)) or launched[0] == gpus:
        return
    if known_sizes(edited.arguments.changed({GPUS: launched[0]})).get("global_batch") != sizes.global_batch:
        old_gpus = size_of(old.word(GPUS)) if old.values.get(GPUS) else None
        raise world_size_error(*launched, gpus, old_gpus)


def global_batch_warnings(old: Arguments, sizes: Sizes) -> list[str]:
    """What the user must know if `sizes` have another global batch than the flags."""
    advice = batch_change(_learning_rate(old), known_sizes(old).get("global_batch"), sizes.global_batch)
    return advice + _train_iters_warnings(old, sizes)


def _train_iters_warnings(old: Arguments, sizes: Sizes) -> list[str]:
    if known_sizes(old).get("global_batch") in (None, sizes.global_batch) or not old.values.get(
        "train-iters"
    ):
        return []
    return [f"{old.fork.spelled('train-iters')} counts steps, so the run now sees another number of samples."]


def _learning_rate(arguments: Arguments) -> float | None:
    with suppress(UnknownError, ValueError):
        return float(arguments.word("lr"))
    return None


def _checkpoint_flags(script: Script) -> list[str]:
    """The flags that name the run's own checkpoints, and not those that it starts from."""
    paths = {name: script.flags[name].value.chars for name in ("save", "load") if name in script.flags}
    return ["output-dir", *(name for name, path in paths.items() if path == paths.get("save"))]


def _as_written(script: Script, flags: Changes) -> dict[str, Setting]:
    """The flags in the fork's own names and words, without those that its defaults already give."""
    fork = script.fork
    arguments = script.arguments
    names = {flag: fork.own_names.get(flag, flag) for flag in flags}
    return {
        names[flag]: fork.written(names[flag], value, script.given)
        for flag, value in flags.items()
        if names[flag] in script.flags or arguments.changed({flag: value}).values != arguments.values
    }


def _dialect(arguments: Arguments) -> str:
    return "Megatron-DeepSpeed" if arguments.is_deepspeed else arguments.fork.name


def _values(script: Script, arguments: Arguments) -> dict[str, dict[str, Any]]:
    """Each size's value, and where the script gives it."""
    values = {}
    unknown = unknown_flags(arguments)
    for name in NUMBERS:
        if name in arguments.values or name in unknown:
            words = arguments.values.get(name)
            flag = script.flags.get(script.fork.own_names.get(name, name))
            is_from_script = flag and script.arguments.values.get(name) == words
            variable = flag.value.default if flag and is_from_script else ""
            values[name if name == GPUS else f"--{name}"] = {
                "value": size_of(words[0]) if words else None,
                "state": "unknown" if words is None else "default" if variable else "known",
                "line": script.mark_of(name).line if is_from_script else None,
                "variable": variable or None,
            }
    return values
