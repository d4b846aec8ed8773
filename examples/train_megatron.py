"""torchrun --nproc_per_node 2 examples/train_megatron.py --tp 2 (or --pp 2), on GPUs"""

import argparse
import os

import torch
from language_model import lines
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig

import dsbatch

LENGTH = 32


def build_model(tp, pp):
    parallel_state.initialize_model_parallel(tp, pp)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    torch.manual_seed(0)
    config = TransformerConfig(
        num_layers=2,
        hidden_size=32,
        num_attention_heads=4,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        tensor_model_parallel_size=tp,
        pipeline_model_parallel_size=pp,
        pipeline_dtype=torch.float32,
        use_cpu_initialization=True,
    )
    ends = {
        "pre_process": parallel_state.is_pipeline_first_stage(),
        "post_process": parallel_state.is_pipeline_last_stage(),
    }
    return GPTModel(config, get_gpt_layer_local_spec(), 256, LENGTH, **ends).cuda()


def forward_step(data_iterator, model):
    tokens = next(data_iterator)
    positions = torch.arange(LENGTH, device=tokens.device).expand(len(tokens), -1)
    future = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device=tokens.device).triu(1)

    def loss_of(losses):
        return losses.mean(), {"loss": losses.mean().item()}

    return model(tokens[:, :-1], positions, future, labels=tokens[:, 1:]), loss_of


def stepping(model, optimizer):
    """With data-parallel ranks, wrap the model in Megatron's DistributedDataParallel, as usual."""

    def train_step(data_iterator, sizes):
        optimizer.zero_grad()
        results = get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=data_iterator,
            model=model,
            num_microbatches=sizes.accumulation,
            micro_batch_size=sizes.micro_batch,
            seq_length=LENGTH,
        )
        optimizer.step()
        return sum(result["loss"] for result in results) / len(results) if results else None

    return train_step


def samples():
    text = torch.cat([torch.as_tensor(line) for line in lines()]).long()
    return text.unfold(0, LENGTH + 1, LENGTH)[:640]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--pp", type=int, default=1)
    arguments = parser.parse_args()
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group()
    model = build_model(arguments.tp, arguments.pp)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

    monitor = dsbatch.attach_megatron(
        model,
        samples(),
        stepping(model, optimizer),
        optimizer=optimizer,
        global_batch=32,
        micro_batch=2,
        memory_budget="90%",
    )
    for step in monitor.epoch():
        if torch.distributed.get_rank() == 0:
            loss = "not finite" if step.loss is None else f"{step.loss:.3f}"
            print(f"step {step.step}: loss {loss}, micro-batch {step.micro_batch}")


if __name__ == "__main__":
    main()
