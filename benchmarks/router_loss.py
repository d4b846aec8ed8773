"""How much `loss_kind="approximate"` changes the gradient of a model with a router's auxiliary loss.

Run it as `python -m benchmarks.router_loss`. One process trains a small Qwen3-MoE under TRL's `SFTTrainer`.
The learning rate is 0, so that each step's gradient is taken at the same weights with the monitor or without.
"""

import tempfile
from typing import Any

import datasets
import numpy as np
import torch
import transformers
import trl
from tokenizers import Tokenizer, models

import dsbatch
from benchmarks.speedups import HEADS, samples_of

STEPS = 8
GLOBAL_BATCH = 32
WORDS = 2048


def gradients(coefficient: float, *, is_regrouped: bool) -> torch.Tensor:
    """A row for each step but the first, which always runs as loaded."""
    rows = []

    class KeepGradient(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_: Any, model: Any, **__: Any) -> None:  # type: ignore[override]
            rows.append(torch.cat([weight.grad.flatten() for weight in model.parameters()]))

    torch.manual_seed(0)
    sizes = {"hidden_size": 96, "num_hidden_layers": 4, "moe_intermediate_size": 64, "head_dim": 32}
    routing = {"num_experts": 16, "num_experts_per_tok": 2, "router_aux_loss_coef": coefficient}
    model = transformers.Qwen3MoeForCausalLM(
        transformers.Qwen3MoeConfig(vocab_size=WORDS, **sizes, **routing, **HEADS)
    )
    lengths = np.random.default_rng(0).lognormal(np.log(64), 0.8, STEPS * GLOBAL_BATCH).clip(8, 512)
    samples = samples_of(lengths.astype(int), WORDS)
    data = datasets.Dataset.from_list(
        [{name: row.tolist() for name, row in each.items()} for each in samples]
    )
    words = Tokenizer(models.WordLevel({"pad": 0, "end": 1}, "pad"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad", eos_token="end")
    with tempfile.TemporaryDirectory() as folder:
        arguments = trl.SFTConfig(
            folder,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=GLOBAL_BATCH // 4,
            max_steps=STEPS,
            learning_rate=0,
            max_grad_norm=0,
            router_aux_loss_coef=coefficient,
            bf16=False,
            use_cpu=True,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(KeepGradient)
        if is_regrouped:
            dsbatch.attach_trainer(trainer, loss_kind="approximate")
        trainer.train()
    return torch.stack(rows[1:])


def main() -> None:
    datasets.arrow_dataset.generate_fingerprint = lambda _: "none"  # It fails with pyarrow 27.
    datasets.disable_progress_bars()
    for coefficient in 0.001, 0.02:
        plain, regrouped = (gradients(coefficient, is_regrouped=is_on) for is_on in (False, True))
        errors = (regrouped - plain).norm(dim=1) / plain.norm(dim=1)
        print(f"Coefficient {coefficient}: mean {errors.mean():.2%}, at most {errors.max():.2%}")


if __name__ == "__main__":
    main()
