"""`pretrain.py ORDERS FLAGS...` runs Megatron's trainer, and saves each rank's weights before and after.

The orders are JSON, with these keys:

    folder    where the results go
    attach    the keywords of `attach_pretrain`, or null for the unmodified job
    faster    "larger" or "smaller": which micro-batches take less time on the tests' clock
    ooms      [rank, iteration, "forward" or "backward", n]: the nth pass of that iteration fails once
    step      the name of a forward step in this module
    is_fork   true if `train_step` has another signature
    scale     a tensor takes this many times its size on the emulated GPU
"""

# ruff: noqa: E402
import inspect
import json
import os
import sys
from collections import Counter
from functools import partial, wraps
from pathlib import Path

os.environ |= {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}

from tests import current_megatron

current_megatron.import_trainer()

import torch
from megatron.core.rerun_state_machine import get_rerun_state_machine
from megatron.core.transformer.transformer_layer import TransformerLayer
from megatron.training import get_args, training

import dsbatch
from dsbatch.gpu_check import pretrain_job
from tests.emulated_gpu import runtime
from tests.launched import clock

ORDERS = json.loads(sys.argv.pop(1))
RANK = int(os.environ["RANK"])
passes = Counter()
iteration = 0


def squared_loss(batches, model):
    losses, loss_func = pretrain_job.forward_step(batches, model)

    def squared(losses):
        total, *rest = loss_func(losses)
        return total.square() / 100, *rest

    return losses, squared


def late_mask(batches, model):
    """From the fifth iteration on, the loss has a mask that the batch does not."""
    losses, loss_func = pretrain_job.forward_step(batches, model)
    [mask] = loss_func.args
    return losses, lambda losses: pretrain_job.masked_sum(mask * (iteration < 4 or losses > 4.8), losses)


def normalised_losses(batches, model):
    losses, loss_func = pretrain_job.forward_step(batches, model)
    return losses / losses.detach().mean(), loss_func


def mean_loss(batches, model):
    """Megatron's older protocol, in which the loss function divides."""
    losses, loss_func = pretrain_job.forward_step(batches, model)

    def mean(losses):
        total, tokens, report = loss_func(losses)
        return total / tokens, report

    return losses, mean


def two_batches(batches, model):
    pretrain_job.next_batch(batches)
    return pretrain_job.forward_step(batches, model)


def fixed_size(batches, model):
    losses, loss_func = pretrain_job.forward_step(batches, model)
    return losses, lambda losses: loss_func(losses.view(2, get_args().seq_length))


def rejected_loss(batches, model):
    """Megatron runs the last iteration again, to see whether its loss is a transient fault."""
    losses, loss_func = pretrain_job.forward_step(batches, model)

    def validated(losses):
        result = loss_func(losses)
        is_rejected = iteration == 7 and model.training
        get_rerun_state_machine().validate_result(result[0], lambda _: is_rejected, "a test", fatal=False)
        return result

    return losses, validated


def note_pass(kind):
    passes[kind] += 1
    if [RANK, iteration, kind, passes[kind]] in ORDERS.get("ooms", ()):
        raise torch.OutOfMemoryError("CUDA out of memory")


def watch_layer(layer, args, kwargs):
    if layer.training:
        hidden = kwargs.get("hidden_states", args[0] if args else None)
        rows = hidden.shape[1]
        clock.spend(0.1 * rows * rows if ORDERS.get("faster") == "smaller" else 0.1 + 0.05 * rows)
        note_pass("forward")
        if hidden.requires_grad and torch.is_grad_enabled():
            hidden.register_hook(lambda _: note_pass("backward"))


def weights_of(chunks):
    return torch.cat([weight.detach().flatten().cpu() for chunk in chunks for weight in chunk.parameters()])


def train(stock, step, chunks, *args, **kwargs):
    for module in torch.nn.ModuleList(chunks).modules():
        if isinstance(module, TransformerLayer):
            module.register_forward_pre_hook(watch_layer, with_kwargs=True)
    before = weights_of(chunks)
    try:
        return stock(step, chunks, *args, **kwargs)
    finally:  # With --exit-interval, it exits.
        results = {"before": before, "after": weights_of(chunks), "summary": monitor and monitor.summary()}
        torch.save(results, Path(ORDERS["folder"], f"rank-{RANK}.pt"))


def counting(stock):
    @wraps(stock)
    def train_step(*args, **kwargs):
        global iteration
        iteration = inspect.signature(stock).bind(*args, **kwargs).arguments["iteration"]
        passes.clear()
        return stock(*args, **kwargs)

    return train_step


if runtime.current:
    runtime.current.scale = ORDERS.get("scale", 1)
training.train_step = counting(training.train_step)
if ORDERS.get("is_fork"):
    del training.train_step.__wrapped__
monitor = None if ORDERS.get("attach") is None else dsbatch.attach_pretrain(**ORDERS["attach"])
training.train = partial(train, training.train)
pretrain_job.train(globals().get(ORDERS.get("step"), pretrain_job.forward_step))
torch.distributed.destroy_process_group()  # Or a thread of gloo may abort the interpreter as it ends.
