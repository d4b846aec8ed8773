"""The estimate of one job as written, and DeepSpeed's own estimate for it."""

import json
from pathlib import Path
from typing import Any
from unittest.mock import patch

from dsbatch.batch import Sizes
from dsbatch.fit.hugging_face import forks
from dsbatch.fit.hugging_face.choices import Fit
from dsbatch.fit.hugging_face.estimate import Estimator
from dsbatch.fit.hugging_face.job import FitJob
from dsbatch.fit.hugging_face.workload import Workload
from dsbatch.job_files.syntax.document import Document


def model_folder(parent: Path, config: dict[str, Any]) -> str:
    folder = parent / str(len(list(parent.iterdir())))
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def estimate(config: dict[str, Any], workload: Workload, sizes: Sizes, budget_bytes: int) -> Fit:
    """The estimate for the older transformers that the benchmarks' figures were measured with."""
    job = FitJob(Document("", "", config), config, workload, sizes.data_parallel, sizes)
    estimator = Estimator(job, budget_bytes, lambda _: None)
    with patch("dsbatch.fit.hugging_face.estimate._TRACE", "benchmarks.memory.older_transformers:trace_of"):
        return estimator.estimate([sizes.micro_batch], has_alternatives=False)


def deepspeeds_estimate(fit: Fit, workload: Workload, stage: int) -> int | None:
    """DeepSpeed has an estimator for ZeRO 2 and one for ZeRO 3."""
    return forks.call(f"{__name__}:_of_deepspeed", workload, stage, fit.summary.gpus) if stage > 1 else None


def _of_deepspeed(workload: Workload, stage: int, gpus: int) -> int:
    import torch
    from deepspeed.runtime.zero import stage3, stage_1_and_2

    from dsbatch.fit.hugging_face.tracing.model import build_model, load_config

    with torch.device("meta"):
        plain = Workload(workload.model, lora=workload.lora)
        model = build_model(plain, load_config(plain, is_cached=True), torch.bfloat16, is_reentrant=False)
    common = {"num_gpus_per_node": gpus, "cpu_offload": False}
    if stage == 2:
        return stage_1_and_2.estimate_zero2_model_states_mem_needs(model.num_parameters(), **common)[1]
    largest = max(sum(each.numel() for each in layer.parameters(recurse=False)) for layer in model.modules())
    sizes = model.num_parameters(), largest
    return stage3.estimate_zero3_model_states_mem_needs(*sizes, cpu_offload_params=False, **common)[1]
