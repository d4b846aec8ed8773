"""Traces of the loops that the published figures came from. Each needs a process of its own."""

import gc
from typing import Any

import torch

from benchmarks.memory.older_transformers import trace_of
from dsbatch.fit.hugging_face.trace import AllocationTrace, RankRun
from dsbatch.fit.hugging_face.tracing import engine
from dsbatch.fit.hugging_face.tracing.allocation_log import AllocationLog
from dsbatch.fit.hugging_face.tracing.calls import STEPS, traced, with_traceable_attention
from dsbatch.fit.hugging_face.tracing.model import batch_for, build_model, load_config
from dsbatch.fit.hugging_face.tracing.placement import GPU
from dsbatch.fit.hugging_face.workload import Workload


def under_deepspeed(run: RankRun, remarks: str) -> AllocationTrace:
    def loss_in_16_bits(logits: Any, labels: Any, **_: Any) -> Any:
        return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())

    def built(*args: Any, **kwargs: Any) -> Any:
        model, last = build_model(*args, **kwargs), {}
        if "keeps the last" in remarks:
            model.register_forward_hook(lambda _, __, output: last.update(logits=output.logits))
        if "no fp32 cast" in remarks:
            model.loss_function = loss_in_16_bits
        if "embeddings also trained" in remarks:
            model.get_input_embeddings().requires_grad_()
        return model

    engine.build_model = built
    return trace_of(run)


def without_deepspeed(workload: Workload, micro_batch: int) -> AllocationTrace:
    config, workload = load_config(workload, is_cached=True), with_traceable_attention(workload)
    log = AllocationLog(micro_batch, workload.seq_length, config.vocab_size)
    with traced(log, micro_batch * workload.seq_length, 0):
        model = build_model(workload, config, torch.bfloat16, is_reentrant=True).train()
        if workload.quantization:
            gc.collect()
            log.forget_freed()
        optimizer = torch.optim.AdamW(
            [each for each in model.parameters() if each.requires_grad], foreach=True
        )
        for _ in range(STEPS):
            log.begin_step()
            log.begin("forward")
            model(**batch_for(workload, config, micro_batch, GPU)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return log.trace()
