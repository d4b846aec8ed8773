"""Check a DeepSpeed config that is given by itself, or through an accelerate config."""

from dataclasses import replace

from dsbatch.errors import UnreadableError
from dsbatch.jobs import accelerate
from dsbatch.jobs.checking import Verdict, check
from dsbatch.jobs.document import Document
from dsbatch.jobs.findings import Placed
from dsbatch.jobs.kinds.options import Options
from dsbatch.jobs.kinds.tools.grpo import GROUP, Grpo
from dsbatch.jobs.layout import Layout
from dsbatch.jobs.reading import read_document
from dsbatch.jobs.shell.text import Mark
from dsbatch.jobs.trainer import TrainerFlags


def check_config(
    file: Document, layout: Layout, flags: TrainerFlags | None, num_generations: int | None = None
) -> tuple[Verdict, list[Placed]]:
    """The verdict on the DeepSpeed config, and the errors in the rest of the job."""
    layout = replace(layout, gpus=layout.gpus or accelerate.processes(file))
    if (flags or num_generations) and not layout.gpus:
        raise UnreadableError(
            "The global batch of the Trainer's flags depends on the world size. Add --gpus."
        )
    linked = accelerate.linked_file(file)
    verdict = check(read_document(linked) if linked else file, layout, flags)
    others = [(each, Mark(file.name, file.line(each.path))) for each in accelerate.refused_key_findings(file)]
    if num_generations and (sizes := verdict.sizes):
        options = Options({GROUP: num_generations}, {}, layout.gpus)
        found = Grpo(options, sizes.micro_batch, sizes.accumulation).batch_findings()
        others += ((each, Mark(file.name, 1)) for each in found)
    elif num_generations and not verdict.errors:
        raise UnreadableError(
            f"{file.name} leaves its sizes to the Trainer, so --num_generations cannot be checked. "
            "Add --per_device_train_batch_size and --gradient_accumulation_steps."
        )
    return verdict, others
