"""The flags and the steps of the memory estimate, which plan, check and generate share.

The estimate's modules are imported only when it is asked for, so that `check` stays quick.
"""

from enum import Enum
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from dsbatch.cli.options import size_option
from dsbatch.errors import UnreadableError
from dsbatch.fit.hugging_face.workload import Given
from dsbatch.terminal import one_line_of, say
from dsbatch.units import MIB, parse_bytes

if TYPE_CHECKING:
    from dsbatch.fit.hugging_face.choices import Fit
    from dsbatch.job_files.deepspeed.trainer import TrainerFlags
    from dsbatch.job_files.job_file import JobFile
    from dsbatch.job_files.layout import Layout
    from dsbatch.job_files.megatron.script import Script
    from dsbatch.job_files.syntax.document import Document
    from dsbatch.job_files.tools.job import ToolJob

_PANEL = "The memory of a Hugging Face job"


class Attention(str, Enum):
    SDPA = "sdpa"
    EAGER = "eager"
    FLASH = "flash_attention_2"


def _option(*names: str, text: str, **more: Any) -> Any:
    return Option(*names, help=text, rich_help_panel=_PANEL, show_default=False, **more)


Memory = Annotated[str, _option(metavar="SIZE", text="The memory of one GPU, such as 80GiB.")]
Model = Annotated[
    str, _option(metavar="ID_OR_FOLDER", text="A model on the Hub, or a folder with its config.json.")
]
SeqLength = Annotated[int | None, size_option(text="Tokens in the longest sample.", panel=_PANEL)]
LoraRank = Annotated[
    int | None,
    size_option(text="Train with LoRA of this rank, by default on all linear layers.", panel=_PANEL),
]
Checkpointing = Annotated[
    bool | None,
    _option("--gradient-checkpointing/--no-gradient-checkpointing", text="As the Trainer's argument."),
]
AttentionChoice = Annotated[Attention | None, _option(text="Default: the job's, or transformers' choice.")]
Padded = Annotated[
    bool | None, _option("--padded/--no-padded", text="Whether the batches have a padding mask.")
]
TrustsCode = Annotated[
    bool, _option("--trust-remote-code", text="Run the Python code that comes with the model.")
]


def given_workload(
    model: str,
    seq_length: int | None,
    lora_rank: int | None,
    checkpointing: bool | None,
    attention: Attention | None,
    is_padded: bool | None,
    trusts_remote_code: bool,
) -> Given:
    values = {
        "model": model or None,
        "seq_length": seq_length,
        "checkpointing": checkpointing,
        "attention": attention and attention.value,
        "is_padded": is_padded,
        "trusts_remote_code": trusts_remote_code or None,
    }
    return Given({name: value for name, value in values.items() if value is not None}, lora_rank)


def budget_of(memory: str, *, is_needed: bool) -> int:
    """It is 0 if no estimate is asked for."""
    if not memory and not is_needed:
        return 0
    if (budget := parse_bytes(memory) or 0) < MIB:
        raise UnreadableError(
            "The estimate needs the memory of one GPU, with its unit, such as --memory 80GiB."
        )
    return budget


def progress(text: str) -> None:
    say(one_line_of(text), "dim", stderr=True)


def own_estimate(
    job: "Document | ToolJob",
    layout: "Layout",
    given: Given,
    flags: "TrainerFlags | None",
    budget: int,
) -> "Fit":
    """The estimate for the job's own settings alone."""
    from dsbatch.fit.hugging_face.estimate import Estimator
    from dsbatch.fit.hugging_face.job import fit_job

    estimator = Estimator(fit_job(job, layout, given, flags), budget, progress)
    return estimator.estimate(has_alternatives=False)


def megatron_file(script: "Script", budget: int) -> "JobFile":
    """The script for `check` or `generate`, which take no --memory with it."""
    from dsbatch.job_files.megatron.script_file import MegatronFile  # Megatron's rules are slow to import.

    if budget:
        raise megatron_error(script.name)
    return MegatronFile(script)


def megatron_error(name: str) -> UnreadableError:
    return UnreadableError(
        f"{name} is a Megatron script, which gives its own model. For its memory, "
        "run dsbatch plan with --memory, and no flag that describes a Hugging Face model."
    )
