"""A loop with Megatron's DDP, its distributed optimizer and a masked loss, monitored and unmodified."""

# ruff: noqa: E402
import json
import os
import sys
from functools import partial
from pathlib import Path

from tests import current_megatron

current_megatron.import_trainer()

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from torch.utils.data import default_collate

import dsbatch

LENGTH = 16
GLOBAL_BATCH = 16
GIVEN = 2
SIZES = 8, 1, 4, 4
"""The micro-batches after the first step."""


def samples(mask_name):
    generator = torch.Generator().manual_seed(0)
    texts = torch.randint(128, (GLOBAL_BATCH * (len(SIZES) + 1), LENGTH + 1), generator=generator)
    return [{"text": text, mask_name: (torch.arange(LENGTH) >= text[0] % LENGTH).float()} for text in texts]


def build(tp, pp):
    torch.manual_seed(0)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    config = TransformerConfig(
        num_layers=2,
        hidden_size=32,
        num_attention_heads=4,
        hidden_dropout=0,
        attention_dropout=0,
        tensor_model_parallel_size=tp,
        pipeline_model_parallel_size=pp,
        pipeline_dtype=torch.float32,
        finalize_model_grads_func=finalize_model_grads,
    )
    first, last = parallel_state.is_pipeline_first_stage(), parallel_state.is_pipeline_last_stage()
    model = GPTModel(config, get_gpt_layer_local_spec(), 128, LENGTH, first, last).cuda()
    overlapped = DistributedDataParallelConfig(use_distributed_optimizer=True, overlap_grad_reduce=True)
    model = DistributedDataParallel(config, overlapped, model)
    config.no_sync_func = model.no_sync
    adam = OptimizerConfig(lr=0.01, adam_eps=1e-3, clip_grad=0, use_distributed_optimizer=True)
    return model, get_megatron_optimizer(adam, [model])


def forward_step(batches, model):
    text, mask = (tensor.cuda() for tensor in next(batches).values())
    positions = torch.arange(LENGTH, device=text.device)

    def loss_func(losses):
        total = (losses * mask).sum()
        return total, mask.sum().int(), {"loss": total.item() / mask.sum().item()}

    is_later = (positions > positions[:, None])[None, None]
    return model(text[:, :-1], positions.expand(len(text), -1), is_later, labels=text[:, 1:]), loss_func


def train_step(model, optimizer, batches, sizes):
    model.zero_grad_buffer()
    optimizer.zero_grad()
    results = get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=batches,
        model=model,
        num_microbatches=sizes.accumulation,
        micro_batch_size=sizes.micro_batch,
        seq_length=LENGTH,
    )
    optimizer.step()
    return results[0]["loss"] if results else None


def weights_of(model):
    return torch.cat([weight.detach().flatten().cpu() for weight in model.parameters()])


def plain(data, tp, pp):
    model, optimizer = build(tp, pp)
    before = weights_of(model)
    sizes = dsbatch.solve(
        parallel_state.get_data_parallel_world_size(), global_batch=GLOBAL_BATCH, micro_batch=GIVEN
    )
    starts = range(GIVEN * parallel_state.get_data_parallel_rank(), len(data), GIVEN * sizes.data_parallel)
    batches = (default_collate(data[start : start + GIVEN]) for start in starts)
    for _ in range(len(SIZES) + 1):
        train_step(model, optimizer, batches, sizes)
    return before, weights_of(model)


def monitored(data, tp, pp):
    model, optimizer = build(tp, pp)
    sizes = {"optimizer": optimizer, "global_batch": GLOBAL_BATCH, "micro_batch": GIVEN}
    monitor = dsbatch.attach_megatron(
        model, data, partial(train_step, model, optimizer), **sizes, shuffle=False
    )

    def fail_at_four(_, inputs, output):
        is_due = monitor.steps_done == len(SIZES) and output.shape[1] == 4
        if is_due and pp == 1 and torch.distributed.get_rank() == 1:
            raise torch.OutOfMemoryError("CUDA out of memory")

    model.module.decoder.register_forward_hook(fail_at_four)
    steps = []
    for step, size in zip(monitor.epoch(), (*SIZES, GIVEN), strict=True):
        steps.append((step.micro_batch, step.replays))
        monitor.resize(micro_batch=size)
    return weights_of(model), steps, monitor.summary()["notes"]


def main(folder, tp, pp, mask_name):
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("nccl")
    parallel_state.initialize_model_parallel(int(tp), int(pp))
    job = samples(mask_name), int(tp), int(pp)
    before, expected = plain(*job)
    found, steps, notes = monitored(*job)
    distance = float((found - expected).norm() / (expected - before).norm())
    result = {"distance": distance, "steps": steps, "notes": notes}
    Path(folder, f"rank-{torch.distributed.get_rank()}.json").write_text(json.dumps(result))


main(*sys.argv[1:])
