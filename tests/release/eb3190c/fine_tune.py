"""A Trainer's job. With --resume, it first makes the Trainer's own checkpoint of step 2, without dsbatch."""

import sys

import deepspeed
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

import dsbatch


def collate(samples):
    tokens = pad_sequence([sample["input_ids"] for sample in samples], batch_first=True)
    return {"input_ids": tokens, "labels": tokens.masked_fill(tokens == 0, -100)}


def trainer_for(steps, **options):
    sizes = {"train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": "auto"}
    arguments = TrainingArguments(
        "trainer",
        deepspeed=sizes | {"zero_optimization": {"stage": 1, "reduce_bucket_size": 5000}},
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_steps=steps,
        use_cpu=deepspeed.get_accelerator().device_name() == "cpu",
        report_to="none",
        **options,
    )
    model = LlamaForCausalLM(LlamaConfig.from_pretrained("model"))
    data = [{"input_ids": torch.arange(1, 4 + number % 9)} for number in range(64)]
    return Trainer(model, arguments, collate, train_dataset=data)


deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
resumes = "--resume" in sys.argv
if resumes:
    trainer_for(2, save_steps=2).train()
trainer = trainer_for(4 if resumes else 3, save_strategy="no")
monitor = dsbatch.attach_trainer(trainer)
trainer.train(resume_from_checkpoint=resumes)
assert monitor.summary()["steps"] == trainer.state.global_step
