"""The cases of test_trainer.py, which run Hugging Face's Trainer on a tiny model."""

import json
import sys
from pathlib import Path

import deepspeed
import torch
import transformers
from deepspeed.accelerator import get_accelerator

folder = Path(sys.argv[-1])


def tiny_model():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes))


def sizes_of(engine):
    return [
        engine.train_batch_size(),
        engine.train_micro_batch_size_per_gpu(),
        engine.gradient_accumulation_steps(),
    ]


def train():
    flags = json.loads((folder / "flags.json").read_text())
    common = [
        "--output_dir",
        str(folder),
        "--max_steps",
        "2",
        "--save_strategy",
        "no",
        "--report_to",
        "none",
    ]
    common += ["--use_cpu", str(get_accelerator().device_name() == "cpu")]
    [arguments] = transformers.HfArgumentParser(transformers.TrainingArguments).parse_args_into_dataclasses(
        common + flags
    )
    model, seen = tiny_model(), []
    model.lm_head.register_forward_hook(lambda _, inputs, __: seen.append(len(inputs[0])))
    data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(32, (256, 4))]
    trainer = transformers.Trainer(model=model, args=arguments, train_dataset=data)
    try:
        trainer.train()
    except ValueError as error:
        return {"error": str(error)}
    return {"sizes": sizes_of(trainer.model_wrapped), "samples_on_this_rank": sum(seen)}


def with_autotp():
    config = {"train_micro_batch_size_per_gpu": 4, "tensor_parallel": {"autotp_size": 2}}
    return config, sizes_of(deepspeed.initialize(model=tiny_model(), config=config)[0])


CASES = {"train": train, "autotp": with_autotp}
