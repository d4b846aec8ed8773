"""The memory estimate of Hugging Face jobs, against rank 0 of each job on this GPU."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dsbatch.batch import Sizes
from dsbatch.cli.fit import progress
from dsbatch.jobs.document import Document
from dsbatch.jobs.fit.job import FitJob
from dsbatch.jobs.fit.workload import Lora, Workload
from dsbatch.launching.devices import Device
from dsbatch.measuring.fit import Estimator
from dsbatch.measuring.fit_confirmation import confirmed, one_device
from dsbatch.units import GIB
from scripts.gpu_check.result import Result

_BUDGET_BYTES = 40 * GIB
_TARGET = 0.04
_TINY = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
_TINY |= {"num_attention_heads": 2, "vocab_size": 512}
_LLAMA_1B = {"model_type": "llama", "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
_LLAMA_1B |= {"num_key_value_heads": 8, "vocab_size": 128256, "tie_word_embeddings": True}
_PYTHIA = {"model_type": "gpt_neox", "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24}
_PYTHIA |= {"num_attention_heads": 16, "vocab_size": 50304}
_STAGE_3 = {"stage": 3, "reduce_bucket_size": "auto", "stage3_prefetch_bucket_size": "auto"}


@dataclass(frozen=True)
class Case:
    model: dict[str, Any]
    gpus: int
    zero: dict[str, Any]
    micro_batch: int
    workload: dict[str, Any] = field(default_factory=dict)


_CASES = {
    "eager attention": Case({"model_type": "gpt2"}, 4, {"stage": 2}, 4, {"attention": "eager"}),
    "ZeRO 3 on 16": Case(_PYTHIA, 16, _STAGE_3, 8, {"checkpointing": True}),
    "LoRA at ZeRO 3": Case(_LLAMA_1B, 4, _STAGE_3, 1, {"lora": Lora(16)}),
    "padding": Case(_LLAMA_1B, 8, {"stage": 2, "overlap_comm": True}, 2, {"is_padded": True}),
    "offload": Case(_LLAMA_1B, 8, {"stage": 2, "offload_optimizer": {"device": "cpu"}}, 2),
}


def hugging_face(device: str, gpus: int, folder: Path) -> Result:
    """On the CPU it runs only the last case, on a tiny model."""
    peaks, problems = {}, []
    for name, case in list(_CASES.items())[-1 if device == "cpu" else 0 :]:
        (model := folder / name.replace(" ", "-")).mkdir()
        (model / "config.json").write_text(json.dumps(_TINY if device == "cpu" else case.model))
        workload = Workload(str(model), 32 if device == "cpu" else 1024, precision="bf16", **case.workload)
        # PyTorch's AdamW stays in place of DeepSpeed's for the CPU, which needs a compiler.
        config = {
            "zero_optimization": case.zero,
            "gradient_clipping": 1.0,
            "zero_force_ds_cpu_optimizer": False,
        }
        job = FitJob(
            Document(name, "", config), config, workload, case.gpus, Sizes(case.micro_batch, 2, case.gpus)
        )
        estimator = Estimator(job, _BUDGET_BYTES, progress)
        fit = confirmed(
            estimator.estimate(has_alternatives=False), estimator, 1, one_device(Device(device)), progress
        )
        own = fit.as_written
        if own.allocated_bytes and own.predicted_allocated_bytes:
            peaks[name] = {"measured": own.allocated_bytes[0], "estimated": own.predicted_allocated_bytes[0]}
        else:
            problems.append(f"{name}: {own.error or fit.summary.notes[-1 - (device == 'cpu')]}")
    errors = {name: each["estimated"] / each["measured"] - 1 for name, each in peaks.items()}
    summary = ", ".join(f"{name} {error:+.1%}" for name, error in errors.items())
    if problems:
        return Result("failed", "; ".join(problems), {"peak_bytes": peaks})
    is_met = all(abs(error) <= _TARGET for error in errors.values())
    return Result.against_target(device, is_met, f"{summary} (target {_TARGET:.0%})", peak_bytes=peaks)
