"""Finding out, before the first update, whether a Trainer's loss depends on how its samples are grouped."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from dsbatch.integrations.transformers.backend import ProbeError, TrainerBackend, TrainerBatch
from dsbatch.integrations.transformers.loading import LoadedBatch
from dsbatch.integrations.transformers.samples import StepSamples
from dsbatch.models.batch_norm import has_batch_norm
from dsbatch.monitor.oom import DroppedStep
from dsbatch.policy import loss_kinds
from dsbatch.policy.loss_kinds import LossKind, Traits

# What rounding may explain, as fractions of the losses and of their differences.
_FP32_TOLERANCE, _HALF_TOLERANCE = (2e-5, 0.0), (3e-3, 0.08)
_DPO_LOSSES_ACROSS_SAMPLES = {"sft", "aot", "aot_pair", "aot_unpaired"}
"""At the first step the policy equals the reference, and so the values of a DPO loss say little."""


class LossProbe:
    """Call `update` on all ranks before each step. It probes again when samples first differ in a new way."""

    def __init__(self, backend: TrainerBackend) -> None:
        self._backend = backend
        self.kind: LossKind | None = None
        """None while it is not known, and for good once there is an `obstacle`."""
        self.obstacle = _known_obstacle(backend.trainer, backend.module)
        """Why no loaded batch may be split, as a clause."""
        self._tested = np.zeros(4, bool)

    def update(self, loaded: Sequence[LoadedBatch], samples: StepSamples) -> None:
        lengths, targets, labels, shifts = self._tested
        is_settled = self.kind and lengths and (targets or labels)
        if self.obstacle or (is_settled and (shifts or self.kind not in loss_kinds.TOKEN_MEANS)):
            return
        traits = traits_of(loaded, samples)
        shapes = np.repeat(samples.shapes, [batch.count for batch in loaded])
        pairs = loss_kinds.telling_pairs(traits, np.flatnonzero(shapes == shapes[0]).tolist())
        rows = self._backend.ranks.gather_array([bool(pairs), *loss_kinds.contrasts(traits, pairs)])
        contrasts = rows[1:].any(axis=1)
        if not rows[0].all() or (self.kind and (self._tested | ~contrasts).all()):
            return
        self._tested |= contrasts
        groups = [group for one, other in pairs for group in ([one], [other], [one, other])]
        try:
            batches = [
                TrainerBatch(samples.collated([samples.samples[i] for i in group]), 1, loaded[0])
                for group in groups
            ]
            self._classify([(traits[one], traits[other]) for one, other in pairs], batches)
        except DroppedStep:
            with suppress(DroppedStep, ProbeError):
                self._check_for_a_sum(batches[0])
        except ProbeError as error:
            self.kind, self.obstacle = None, f"the loss of one or two samples cannot be computed ({error})"

    def _classify(self, pairs: list[tuple[Traits, Traits]], batches: list[TrainerBatch]) -> None:
        backend = self._backend
        losses = backend.probe(batches)
        values = np.array([float(each) for each in losses]).reshape(-1, 3)
        squares = backend.ranks.gather_array(loss_kinds.squared_errors(pairs, values)).sum(axis=1)
        if not np.isfinite(squares).all():
            self._tested[:] = False  # As after an fp16 overflow. The next step is probed.
            return
        of_size, of_spread = _FP32_TOLERANCE if _is_exact(backend) else _HALF_TOLERANCE
        of_size = max(of_size, 2 * torch.finfo(losses[0].dtype).eps)
        self.kind = loss_kinds.kind_that_fits(squares.tolist(), of_size, of_spread)
        if not self.kind:
            self.obstacle = (
                "the loss of two samples is neither the sum nor a mean of their own losses, as with in-batch "
                "negatives, class weights, or padding that is not masked"
            )

    def _check_for_a_sum(self, single: TrainerBatch) -> None:
        """For when two samples do not fit: a sum over tokens is halved by twice the `num_items_in_batch`."""
        backend, origin = self._backend, single.origin
        if origin.items is not None and not self.kind:
            doubled = single._replace(origin=replace(origin, items=2 * origin.items))
            whole, half = map(float, backend.probe([single, doubled]))
            if all(backend.ranks.gather([abs(whole - 2 * half) < 0.01 * abs(whole)])[0]):
                self.kind = LossKind.SUM


def traits_of(loaded: Sequence[LoadedBatch], samples: StepSamples) -> list[Traits]:
    labels = (each for batch in loaded for each in batch.labels)
    return [Traits(length, *each) for length, each in zip(samples.lengths, labels, strict=True)]


def _known_obstacle(trainer: Any, model: torch.nn.Module) -> str | None:
    config = getattr(model, "config", None)
    if has_batch_norm(model.modules()):
        return "BatchNorm takes its statistics from a micro-batch"
    has_router_loss = getattr(config, "output_router_logits", False) and getattr(
        config, "router_aux_loss_coef", 1
    )
    if has_router_loss or getattr(trainer, "aux_loss_enabled", False):
        return "the router's auxiliary loss balances the experts over a micro-batch"
    names = getattr(trainer, "loss_types", None) or getattr(trainer, "loss_type", None) or ()
    if across := _DPO_LOSSES_ACROSS_SAMPLES.intersection([names] if isinstance(names, str) else names):
        return f'the "{min(across)}" loss is computed over a micro-batch as a whole'
    return None


def _is_exact(backend: TrainerBackend) -> bool:
    arguments, engine = backend.trainer.args, backend.engine
    has_tf32 = backend.device.type == "cuda"  # Convolutions use it by default.
    is_half = engine.get_data_types()[0] != torch.float32 or engine.torch_autocast_enabled()
    return not (has_tf32 or is_half or arguments.bf16 or arguments.fp16)
