"""Prints what megatron-core's models hold on one CPU rank, as JSON: saved tensors, parameters and gradients.

Its argument lists the cases, each as the keywords of `measure`. It patches torch, so it needs a process of
its own.
"""

import contextlib
import json
import os
import sys
from types import SimpleNamespace

os.environ["TORCHDYNAMO_DISABLE"] = "1"

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec, get_gpt_mtp_block_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import MLATransformerConfig, TransformerConfig, multi_latent_attention
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.moe import grouped_gemm_util, moe_utils
from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper

_TYPE_NAMES = {torch.bfloat16: "BFloat16", torch.float32: "Float"}


class OnCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.cuda:
            return args[0]
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        return function(*args, **kwargs)


def grouped_product(inputs, weights, counts, trans_b):
    return torch.cat([rows @ each for rows, each in zip(inputs.split(counts.tolist()), weights, strict=True)])


def type_as_on_a_gpu(tensor, dtype=None):
    return tensor.to(dtype) if dtype else f"torch.cuda.{_TYPE_NAMES[tensor.dtype]}Tensor"


def without_gpus_or_transformer_engine():
    stream = SimpleNamespace(wait_stream=lambda _: None, synchronize=lambda: None)
    stream.record_event = lambda: stream
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *_: None
    torch.cuda.Stream = torch.cuda.current_stream = lambda: stream
    random = tensor_parallel.random
    random._get_cuda_rng_state = lambda *_, **__: None
    random.CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()
    random.FP8GlobalStateManager = SimpleNamespace(is_fp8_enabled=lambda: False)
    random.activation_recompute_forward = lambda **_: contextlib.nullcontext()
    moe_utils.te_general_gemm = None
    multi_latent_attention.TELinear = SimpleNamespace
    grouped_gemm_util.grouped_gemm = grouped_gemm_util.ops = SimpleNamespace(gmm=grouped_product)
    torch.Tensor.type = type_as_on_a_gpu
    MTPLossLoggingHelper.save_loss_to_tracker = lambda *_, **__: None
    # Latent attention passes head sizes that only Transformer Engine takes.
    build = DotProductAttention.__init__
    DotProductAttention.__init__ = lambda *args, k_channels=0, v_channels=0, **rest: build(*args, **rest)
    return OnCpu()


def bytes_of(tensors):
    storages = (each.untyped_storage() for each in tensors if each is not None)
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values())


def gradient_bytes(model, config, in_bf16):
    """The gradient buffers, and the copies that the optimizer has during its step and after `zero_grad`."""
    wrapped = DistributedDataParallel(
        config, DistributedDataParallelConfig(grad_reduce_in_fp32=not in_bf16), model
    )
    optimizer = get_megatron_optimizer(OptimizerConfig(bf16=True, lr=0.1), [wrapped])
    buffers = [each.grad_data for each in wrapped.buffers]
    optimizer.prepare_grads()
    in_step = bytes_of([*buffers, *(each.grad for each in optimizer.get_parameters())])
    optimizer.zero_grad()
    return bytes_of([*buffers, *(each.grad for each in optimizer.get_parameters())]), in_step


def measure(tokens, vocabulary, swiglu, grad_reduce_in_bf16=None, **settings):
    kind = MLATransformerConfig if settings.get("multi_latent_attention") else TransformerConfig
    gated = {"gated_linear_unit": True, "activation_func": torch.nn.functional.silu} if swiglu else {}
    settings |= {"params_dtype": torch.bfloat16} if settings.get("bf16") else {}
    config = kind(
        use_cpu_initialization=True, add_bias_linear=False, bias_activation_fusion=swiglu, **gated, **settings
    )
    spec = get_gpt_decoder_block_spec(config, use_transformer_engine=False)
    mtp = get_gpt_mtp_block_spec(config, spec, False) if config.mtp_num_layers else None
    model = GPTModel(config, spec, vocabulary, tokens, position_embedding_type="none", mtp_block_spec=mtp)
    model.to(config.params_dtype)
    if grad_reduce_in_bf16 is not None:
        return {"gradient_bytes": gradient_bytes(model, config, grad_reduce_in_bf16)}
    weights = {each.untyped_storage().data_ptr() for each in model.parameters()}
    saved = []
    ids = torch.randint(vocabulary, (1, tokens))
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        model(ids, torch.arange(tokens)[None], None, labels=ids, loss_mask=torch.ones(1, tokens))
    # Counted after the forward pass, as some checkpoints free the storage of a tensor that is already saved.
    sizes = {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in saved}
    return {
        "saved_bytes": sum(size for address, size in sizes.items() if address not in weights),
        "parameters": sum(each.numel() for each in model.parameters()),
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    on_cpu = without_gpus_or_transformer_engine()
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    tensor_parallel.random.initialize_rng_tracker()
    with on_cpu:
        print(json.dumps([measure(**case) for case in json.loads(sys.argv[1])]))
