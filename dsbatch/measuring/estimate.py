"""Planning for a Megatron script, from estimates only. Nothing is launched."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dsbatch.batch import SizeError, Sizes
from dsbatch.errors import DsbatchError, UnreadableError
from dsbatch.jobs.findings import GPUS, Setting
from dsbatch.jobs.megatron.arguments import GLOBAL, PP, TP, Arguments
from dsbatch.jobs.megatron.generating import rewritten, unknown_size
from dsbatch.jobs.megatron.known_flags import check_assumed
from dsbatch.jobs.megatron.rules import layout_errors, sizes_of
from dsbatch.jobs.megatron.script import Script
from dsbatch.jobs.rules import zero_stage
from dsbatch.jobs.scripts.embedded import configs_of, inputs_of
from dsbatch.jobs.values import UnknownError
from dsbatch.planning.grid import MAX_GPUS, Lists
from dsbatch.planning.megatron_layouts import layouts, recommended
from dsbatch.planning.transformer_memory import GPT2_VOCABULARY, vocabulary
from dsbatch.records.candidates import Candidate, write_candidates
from dsbatch.records.names import best_name
from dsbatch.records.ownership import OutputDirectory

_UNMODELLED_FLAGS = (
    "offload",
    "cpu-optimizer",
    "fp8",
    "hybrid",
    "precision-aware",
    "lora",
    "layout",
    "decoder-seq",
)


@dataclass(frozen=True)
class Estimate:
    script: Script
    candidates: list[Candidate]
    about: dict[str, Any]

    def write(self, output: OutputDirectory) -> tuple[Path | None, list[str]]:
        """Write the records and the recommended script.

        Returns the script's path (None if nothing fits) and warnings.
        """
        name = best_name(self.script.name)
        output.check([name], inputs_of(self.script))
        write_candidates(output.path, self.candidates, self.about)
        output.remove(name)
        if not (best := recommended(self.candidates)):
            return None, []
        assert best.accumulation and best.data_parallel and best.tensor_parallel
        sizes = Sizes(best.micro_batch, best.accumulation, best.data_parallel)
        edited, warnings = rewritten(
            self.script, self.about["gpus"], {TP: best.tensor_parallel, PP: best.stages}, sizes
        )
        output.write(name, edited.to_bytes(), like=Path(self.script.name))
        return output.path / name, warnings


def estimate(
    script: Script, gpus: int | None, budget_bytes: int | None, lists: Lists, assumed: Mapping[str, Setting]
) -> Estimate:
    """Estimate every valid layout.

    The `assumed` flags affect the estimates, but are not written to the script.
    """
    check_assumed(assumed, script)
    arguments = Arguments(script.arguments.values).changed({**assumed, **({GPUS: gpus} if gpus else {})})
    try:
        if (gpus := arguments.number(GPUS)) > MAX_GPUS:
            raise UnreadableError(f"A plan is for at most {MAX_GPUS:,} GPUs. Lower --gpus.")
        totals = lists.global_batches or [arguments.number(GLOBAL) or _own_global_batch(script, arguments)]
        stage = zero_stage_of(script)
        found = layouts(
            arguments,
            totals,
            budget_bytes,
            zero_stage=stage,
            stages=lists.stages,
            micro_batches=lists.micro_batches,
        )
        notes = _notes(script, arguments)
    except UnknownError as error:
        raise DsbatchError(f"{unknown_size(script, error)} Or give --set {error.args[0]}=VALUE.") from error
    if not found:
        cause = "".join(f" With its current layout: {each.message}" for each in layout_errors(arguments)[:1])
        raise DsbatchError(f"No layout of {script.name} on {gpus} GPUs meets Megatron's rules.{cause}")
    return Estimate(script, found, {"kind": "estimate", "script": script.name, "gpus": gpus, "notes": notes})


def zero_stage_of(script: Script) -> int:
    return max(
        (zero_stage(each.document.data) for each in configs_of(script) if each.document), default=0
    ) or int(
        next((word for word in script.arguments.values.get("zero-stage") or () if word in ("1", "2", "3")), 0)
    )


def _own_global_batch(script: Script, arguments: Arguments) -> int:
    for each in (script.arguments, arguments):
        with suppress(UnknownError, SizeError):
            return sizes_of(each).global_batch
    raise UnknownError(GLOBAL)


def _notes(script: Script, arguments: Arguments) -> list[str]:
    notes = []
    if vocabulary(arguments) is None:
        notes.append(
            f"The script does not give the vocabulary size, so {GPT2_VOCABULARY:,} is assumed. "
            "A larger vocabulary needs more memory: give it with --set vocab-size=N."
        )
    if others := [
        f"--{flag}"
        for flag in arguments.values
        if any(part in flag for part in _UNMODELLED_FLAGS) and "lora-rank" not in flag
    ]:
        notes.append(f"The estimates ignore {', '.join(others)}.")
    if script.unknown_words:
        notes.append(f"Line {script.unknown_words[0].line} may add flags that the estimates do not include.")
    return notes
