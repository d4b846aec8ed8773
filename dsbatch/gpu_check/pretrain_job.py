"""A GPT for Megatron-LM's own trainer, on synthetic text. The megatron-core wheel has no `pretrain_gpt.py`.

It takes Megatron's flags. With `--eod-mask-loss`, the loss leaves out a prompt of random length.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state
from megatron.core.enums import ModelType
from megatron.core.utils import get_attr_wrapped_model
from megatron.training import argument_utils, get_args, global_vars, pretrain
from megatron.training.arguments import parse_and_validate_args
from torch import distributed
from torch.utils.data import Dataset

_SAMPLES = 100_000


class RandomText(Dataset[dict[str, torch.Tensor]]):
    def __init__(self, split: int) -> None:
        self._split = split

    def __len__(self) -> int:
        return _SAMPLES

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        flags = get_args()
        generator = np.random.default_rng([self._split, index])
        text = torch.from_numpy(generator.integers(flags.vocab_size - 1, size=flags.seq_length + 1))
        mask = torch.ones(flags.seq_length)
        if flags.eod_mask_loss:
            mask[: generator.integers(flags.seq_length)] = 0
        return {"text": text, "loss_mask": mask}


def _splits(sizes: Sequence[int], vp_stage: int | None = None) -> list[RandomText]:
    return [RandomText(split) for split in range(len(sizes))]


def next_batch(batches: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """As in `pretrain_gpt.py`, the first tensor-parallel rank loads the batch and sends it to the others."""
    flags = get_args()
    device = torch.cuda.current_device()
    if parallel_state.get_tensor_model_parallel_rank() == 0:
        batch = next(batches)
        text = batch["text"].cuda(non_blocking=True)
        mask = batch["loss_mask"].cuda(non_blocking=True)
    else:
        text = torch.empty(flags.micro_batch_size, flags.seq_length + 1, dtype=torch.long, device=device)
        mask = torch.empty(flags.micro_batch_size, flags.seq_length, device=device)
    if flags.tensor_model_parallel_size > 1:
        source = parallel_state.get_tensor_model_parallel_src_rank()
        for tensor in text, mask:
            distributed.broadcast(tensor, source, parallel_state.get_tensor_model_parallel_group())
    return text, mask


def masked_sum(mask: torch.Tensor, losses: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, dict[str, Any]]:
    total = torch.sum(losses.float() * mask)
    tokens = mask.sum().int()
    return total, tokens, {"lm loss": torch.stack([total.detach(), tokens])}


def forward_step(batches: Any, model: Any) -> tuple[torch.Tensor, Any]:
    length = get_args().seq_length
    positions = torch.arange(length, device=torch.cuda.current_device())
    is_later = (positions > positions[:, None])[None, None]
    if not (get_attr_wrapped_model(model, "pre_process") or get_attr_wrapped_model(model, "post_process")):
        return model(None, None, is_later), None
    text, mask = next_batch(batches)
    losses = model(text[:, :-1], positions.expand(len(text), -1), is_later, labels=text[:, 1:])
    return losses, partial(masked_sum, mask)


def train(step: Callable[..., Any] = forward_step) -> None:
    """It reads the flags from `sys.argv`."""
    flags = parse_and_validate_args()
    config = argument_utils.pretrain_cfg_container_from_args(
        flags, argument_utils.gpt_config_from_args(flags)
    )
    if hasattr(global_vars, "set_run_config"):
        global_vars.set_run_config(config)
    pretrain(config, _splits, ModelType.encoder_or_decoder, step)
