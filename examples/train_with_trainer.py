"""deepspeed --num_gpus 2 examples/train_with_trainer.py [ANY FLAG OF THE TRAINER]"""

import sys
from pathlib import Path

import deepspeed
import torch
from language_model import PADDING, lines, pad
from transformers import HfArgumentParser, LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

import dsbatch


def collate(samples: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    tokens = pad([sample["input_ids"] for sample in samples])
    return {"input_ids": tokens, "labels": tokens.masked_fill(tokens == PADDING, -100)}


deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # On CPU ranks, this saves a compilation.
defaults = {
    "deepspeed": Path(__file__).with_name("trainer_config.json"),
    "output_dir": "runs/trainer",
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 8,
    "num_train_epochs": 1,
    "learning_rate": 3e-3,
    "logging_steps": 4,
    "use_cpu": deepspeed.get_accelerator().device_name() == "cpu",
}
flags = [f"--{name}={value}" for name, value in defaults.items()] + sys.argv[1:]
[arguments] = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses(flags)
sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 4}
model = LlamaForCausalLM(LlamaConfig(vocab_size=256, **sizes))
trainer = Trainer(model, arguments, collate, train_dataset=[{"input_ids": line} for line in lines()])

dsbatch.attach_trainer(trainer)
trainer.train()
