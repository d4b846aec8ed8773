"""Ranks that train the example's GPTModel under the monitor, and against Megatron's schedule alone."""

import contextlib
import json
import os
import sys
from functools import partial
from pathlib import Path

os.environ["TORCHDYNAMO_DISABLE"] = "1"

import pytest
import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.num_microbatches_calculator import get_num_microbatches

import dsbatch
from dsbatch.fit.megatron.transformer_memory import Transformer
from dsbatch.job_files.megatron.arguments import Arguments
from tests.launched import clock

sys.path.insert(0, str(Path(__file__).parents[3] / "examples"))
import train_megatron as example


class OnCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.cuda:
            return args[0]
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        return function(*args, **kwargs)


def without_gpus():
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.set_device = torch.cuda.synchronize = lambda *_: None
    tensor_parallel.model_parallel_cuda_manual_seed = lambda _: None
    tensor_parallel.random.CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()
    return OnCpu()


def gradients(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def with_a_cost_per_micro_batch(stepping, *arguments):
    """So that a larger micro-batch is faster however busy the machine is."""
    train_step = stepping(*arguments)

    def slowed(data_iterator, sizes):
        clock.spend(0.1 * sizes.accumulation)
        return train_step(data_iterator, sizes)

    return slowed


def compare(tp, pp, folder):
    model, data = example.build_model(tp, pp), example.samples()[:70]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    train_step = example.stepping(model, optimizer)
    sizes = {"optimizer": optimizer, "global_batch": 16, "micro_batch": 2}
    monitor = dsbatch.attach_megatron(model, data, train_step, **sizes, shuffle=False, output_dir=folder)
    errors = []
    for step, following in zip(monitor.epoch(), (8, 1, 16, 4), strict=True):
        assert get_num_microbatches() == step.accumulation
        found = gradients(model)
        loss = train_step(iter([data[16 * step.step :][:16].cuda()]), dsbatch.Sizes(16, 1, 1))
        assert loss is None or loss == pytest.approx(step.loss, rel=1e-5)
        errors.append(float((found - gradients(model)).norm() / gradients(model).norm()))
        monitor.resize(micro_batch=following)
    with pytest.raises(ValueError, match="dataset"):
        monitor.resize(global_batch=128)

    flags = {"gpus": 2, "tensor-model-parallel-size": tp, "pipeline-model-parallel-size": pp, "num-layers": 2}
    flags |= {
        "hidden-size": 32,
        "num-attention-heads": 4,
        "seq-length": 32,
        "micro-batch-size": 1,
        "vocab-size": 256,
    }
    flags |= {"untie-embeddings-and-output-weights": True}
    estimate = Transformer(Arguments({}).changed(flags), 1).parameters(
        parallel_state.get_pipeline_model_parallel_rank()
    )
    counted = sum(p.numel() for name, p in model.named_parameters() if "position" not in name)
    result = {"errors": errors, "estimated_parameters": estimate[0], "parameters": counted}
    (folder / f"rank-{torch.distributed.get_rank()}.json").write_text(json.dumps(result))
    parallel_state.destroy_model_parallel()


has_gpus = os.environ["DS_ACCELERATOR"] == "cuda"
with contextlib.nullcontext() if has_gpus else without_gpus():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("nccl" if has_gpus else "gloo")
    case, folder = sys.argv[1:]
    if case == "example":
        sys.argv[1:] = ["--pp", "2"]
        example.stepping = partial(with_a_cost_per_micro_batch, example.stepping)
        example.main()
    else:
        compare(*{"tensor": (2, 1), "pipeline": (1, 2)}[case], Path(folder))
