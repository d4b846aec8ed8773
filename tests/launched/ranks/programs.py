"""Ordinary training scripts, which know nothing of dsbatch: `programs.py NAME ARGUMENTS...`."""

import json
import os
import sys
import time
from pathlib import Path

import torch
from torch import nn

from tests.launched import clock

IS_CPU = os.environ["DS_ACCELERATOR"] == "cpu"
STARTED_AT = time.time()

clock.install()
time.time = lambda: STARTED_AT + clock.read()  # DeepSpeed and MMEngine time their steps with it.


def slow_to_call(model, seconds):
    """A wait in each forward pass makes fewer, larger micro-batches faster on a machine under any load."""
    model.register_forward_pre_hook(lambda *_: clock.spend(seconds))
    return model


def with_deepspeed(path, *flags):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    config, model = json.loads(Path(path).read_text()), slow_to_call(nn.Linear(64, 64), 0.003)
    if "--own-accumulation" in flags:
        config["gradient_accumulation_steps"] = 16
    engine = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters()), config=config)[
        0
    ]
    while True:
        engine.backward(
            engine(torch.ones(engine.train_micro_batch_size_per_gpu(), 64, device=engine.device)).sum()
        )
        engine.step()


def with_trainer(*flags):
    """It trains without end, unless the flags say otherwise."""
    import deepspeed
    import transformers

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    common = [
        "--num_train_epochs",
        "1e6",
        "--save_strategy",
        "no",
        "--report_to",
        "none",
        "--use_cpu",
        str(IS_CPU),
    ]
    [arguments] = transformers.HfArgumentParser(transformers.TrainingArguments).parse_args_into_dataclasses(
        [*common, *flags]
    )
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2)
    )
    data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(32, (256, 4))]
    model.transformer.wte.register_forward_hook(fail_in_a_large_evaluation)
    trainer = transformers.Trainer(slow_to_call(model, 0.08), arguments, train_dataset=data)
    trainer.train()
    if arguments.do_eval:
        trainer.save_metrics("eval", trainer.evaluate(data[:16]))


def fail_in_a_large_evaluation(module, _, output):
    if not torch.is_grad_enabled() and len(output) > 2:
        raise torch.OutOfMemoryError("out of memory")


def with_mmengine(path, _, *options):
    from mmengine import DATASETS, MODELS, Config
    from mmengine.model import BaseModel
    from mmengine.runner import Runner

    @MODELS.register_module()
    class Model(BaseModel):
        def __init__(self):
            super().__init__()
            self.layer = slow_to_call(nn.Linear(64, 64), 0.003)

        def forward(self, inputs, mode):
            return {"loss": self.layer(torch.stack(inputs)).square().mean()}

    DATASETS.register_module("Ones", module=lambda: [{"inputs": torch.ones(64)}] * 4096)
    config = Config.fromfile(path)
    config.merge_from_dict({key: json.loads(value) for key, value in (each.split("=") for each in options)})
    if IS_CPU:
        torch.distributed.init_process_group("gloo")
        config.model_wrapper_cfg = {"type": "MMDistributedDataParallel", "device_ids": None}
    Runner.from_cfg(config).train()


name, *words = (word for word in sys.argv[1:] if not word.startswith("--local_rank"))
globals()[f"with_{name}"](*words)
# gloo's threads now and then abort the interpreter's shutdown, which `tune` would report as a failed trial.
torch.distributed.barrier()
sys.stdout.flush()
os._exit(0)
