"""deepspeed --num_gpus 2 examples/train_plain.py [CONFIG]"""

import sys
from pathlib import Path

import deepspeed
from language_model import LanguageModel, lines, next_byte_loss, pad
from torch.utils.data import DataLoader, DistributedSampler

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # On CPU ranks, this saves a compilation.
model, dataset = LanguageModel(), lines()
config = sys.argv[-1] if sys.argv[-1].endswith(".json") else str(Path(__file__).with_name("ds_config.json"))
engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]

sampler = DistributedSampler(dataset)
for tokens in DataLoader(dataset, engine.train_micro_batch_size_per_gpu(), sampler=sampler, collate_fn=pad):
    loss = next_byte_loss(engine, tokens.to(engine.device))
    engine.backward(loss)
    engine.step()
    if engine.global_rank == 0 and engine.was_step_applied():
        print(f"step {engine.global_steps - 1}: loss {loss.item():.3f}")
