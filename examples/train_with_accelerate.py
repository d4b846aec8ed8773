"""deepspeed --num_gpus 2 examples/train_with_accelerate.py"""

import deepspeed
import torch
from accelerate import Accelerator, DeepSpeedPlugin, PartialState
from language_model import LanguageModel, lines, next_byte_loss, pad
from torch.utils.data import DataLoader

import dsbatch

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # On CPU ranks, this saves a compilation.
PartialState(cpu=not torch.cuda.is_available())  # Only CPU ranks need this line.
plugin = DeepSpeedPlugin(zero_stage=2, gradient_accumulation_steps=2, gradient_clipping=1.0)
accelerator = Accelerator(deepspeed_plugin=plugin)

model = LanguageModel()
loader = DataLoader(lines(), batch_size=8, shuffle=True, collate_fn=pad)
optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.2, total_iters=4)
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)

# This takes the place of the loop over the loader, with its backward and its steps.
monitor = dsbatch.attach(model, loader, loss_fn=next_byte_loss, scheduler=scheduler, length_fn=len)
for step in monitor.epoch():
    loss = "not finite" if step.loss is None else f"{step.loss:.3f}"
    accelerator.print(f"step {step.step}: loss {loss}, learning rate {step.lr:.1e}")
