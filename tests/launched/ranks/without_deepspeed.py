"""`without_deepspeed.py FOLDER PRECISION` trains in one process, with no process group and no DeepSpeed.

It saves a run with the monitor and an OOM, and an unmodified one.
"""

import sys
from pathlib import Path

sys.modules["deepspeed"] = None  # Importing it now fails.

import torch  # noqa: E402
import transformers  # noqa: E402

import dsbatch  # noqa: E402
from tests.launched import trainer_jobs as jobs  # noqa: E402

folder, precision = Path(sys.argv[1]), sys.argv[2]
ARGUMENTS = {
    "output_dir": folder,
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 2,
    "gradient_checkpointing": True,
    "max_steps": 6,
    "optim": "sgd",
    "learning_rate": 0.1,
    "logging_steps": 1,
    "eval_strategy": "steps",
    "eval_steps": 3,
    "save_strategy": "no",
    "disable_tqdm": True,
    "use_cpu": not torch.cuda.is_available(),
    "bf16": precision == "bf16",
    "fp16": precision == "fp16",
}


class Failures(transformers.TrainerCallback):
    """Step 1 overflows in fp16. With the monitor, step 3 runs out of memory once."""

    def __init__(self, trainer, has_oom):
        self._trainer = trainer
        self._has_oom = has_oom
        trainer.model.model.norm.weight.register_hook(self._on_gradient)

    def on_pre_optimizer_step(self, arguments, state, control, model, **_):
        model.lm_head.weight.grad.mul_(0.5)

    def _on_gradient(self, gradient):
        step = self._trainer.state.global_step
        if step == 3 and self._has_oom:
            self._has_oom = False
            raise torch.OutOfMemoryError("out of memory")
        return gradient * torch.inf if step == 1 and precision == "fp16" else gradient


def trained(is_monitored):
    trainer = jobs.causal(ARGUMENTS, data=jobs.with_prompts(48))
    trainer.add_callback(Failures(trainer, is_monitored))
    if is_monitored:
        dsbatch.attach_trainer(trainer, max_tokens=60, speedups=["checkpointing", "chunked_loss", "packing"])
    start = {name: weight.detach().cpu().clone() for name, weight in trainer.model.named_parameters()}
    trainer.train()
    weights = {name: weight.detach().cpu() for name, weight in trainer.model.named_parameters()}
    return {"start": start, "weights": weights, "logs": trainer.state.log_history[:-1]}


torch.save((trained(True), trained(False)), folder / "result.pt")
assert not torch.distributed.is_initialized()
