"""deepspeed --num_gpus 2 examples/train_with_dsbatch.py [CONFIG]"""

import sys
from pathlib import Path

import deepspeed
from language_model import LanguageModel, count_targets, lines, next_byte_loss, pad

import dsbatch

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # On CPU ranks, this saves a compilation.
model, dataset = LanguageModel(), lines()
config = sys.argv[-1] if sys.argv[-1].endswith(".json") else str(Path(__file__).with_name("ds_config.json"))
engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]

monitor = dsbatch.attach(
    engine, dataset, loss_fn=next_byte_loss, collate_fn=pad, weight_fn=count_targets, memory_budget="90%"
)
for step in monitor.epoch():
    if engine.global_rank == 0:
        loss = "not finite" if step.loss is None else f"{step.loss:.3f}"
        print(f"step {step.step}: loss {loss}, micro-batch {step.micro_batch}")
