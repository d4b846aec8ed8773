"""What an estimate is for, and what it assumes, in words."""

from collections.abc import Iterator

from dsbatch.fit.hugging_face.engine_config import precision_of, uses_nvme
from dsbatch.fit.hugging_face.job import FitJob
from dsbatch.fit.hugging_face.trace import ModelFacts, RankRun
from dsbatch.job_files.syntax.document import lookup


def describe(run: RankRun, facts: ModelFacts) -> str:
    workload, count = run.workload, facts.parameters
    size = f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.3g}M"
    words = [f"{workload.model} ({facts.name}, {size} parameters)", f"{workload.seq_length} tokens"]
    words += [precision_of(run.config, workload), f"attention {facts.attention}"]
    return ", ".join([*words, f"LoRA rank {workload.lora.rank}"] if workload.lora else words)


def notes_on(job: FitJob, facts: ModelFacts) -> Iterator[str]:
    workload, precision = job.workload, precision_of(job.config, job.workload)
    if not workload.precision and lookup(job.config, precision, "enabled") == "auto":
        yield f'"auto" is taken to turn {precision} on, as --{precision} does. For fp32, set it to false.'
    if not workload.is_padded and facts.attention == "sdpa":
        yield "Every sample is taken to have the full length. A padding mask needs more memory: add --padded."
    if facts.takes_images and not workload.may_have_images:
        yield "The batches are taken to hold only text. With images, the real peak is higher."
    if 0 < (facts.max_positions or 0) < workload.seq_length:
        yield f"The model is configured for {facts.max_positions} tokens, and may fail on longer samples."
    if uses_nvme(job.config):
        yield "NVMe offload is traced as offload to the host, so the host needs less memory than is shown."
    if job.is_expandable:
        yield "expandable_segments is set, so next to no fragments are counted."
