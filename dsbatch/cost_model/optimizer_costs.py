"""What each layer's weights cost at a given precision, ZeRO stage and data-parallel size."""

from dataclasses import dataclass, replace

import numpy as np

from dsbatch.cost_model.profile import Profile, Sharding
from dsbatch.cost_model.schedule import Floats
from dsbatch.job_files.settings import Settings
from dsbatch.units import MIB

POOLED_BYTES = 32 * MIB
"""glibc maps and unmaps a larger tensor each time, and keeps the memory of smaller ones for reuse."""


@dataclass(frozen=True)
class UpdateCosts:
    """The memory and time of the weights and their update. Each array has an entry for each layer."""

    resting_bytes: Floats
    gradient_bytes: Floats
    """One micro-batch's gradient, which a layer's measured workspace includes."""
    pass_bytes: Floats
    """The accumulated gradients, which are held during forward and backward once one backward has run."""
    workspace_bytes: Floats
    """The extra memory of an update that works on one layer at a time."""
    flat_bytes: Floats
    """The extra memory of an update on all layers at once. The larger of this and the workspace counts."""
    churned_bytes: Floats
    """Gradients that leave holes in the allocator's pool."""
    accumulate_seconds: Floats
    pass_seconds: Floats
    reduce_seconds: Floats
    update_seconds: Floats
    bucket_bytes: float = 0.0


def update_costs(profile: Profile, settings: Settings, data_parallel: int) -> UpdateCosts:
    profile = replace(profile, weights=profile.weights_of(settings))
    plain = _plain(profile, data_parallel)
    sharding, reference = profile.sharding_of(settings), profile.sharding_of(Settings())
    if sharding and reference and sharding is not reference:
        return _sharded(profile, plain, sharding, reference, data_parallel)
    return plain


def _column(profile: Profile, name: str) -> Floats:
    return np.array([getattr(layer, name) for layer in profile.weights], dtype=np.float64)


def _plain(profile: Profile, data_parallel: int) -> UpdateCosts:
    """The costs in fp32 at ZeRO 0, which were measured on the layers themselves."""
    gradients, workspace = _column(profile, "gradient_bytes"), _column(profile, "update_workspace_bytes")
    flat = gradients * (data_parallel > 1)
    return UpdateCosts(
        resting_bytes=_column(profile, "parameter_bytes") + _column(profile, "optimizer_bytes"),
        gradient_bytes=gradients,
        pass_bytes=gradients,
        workspace_bytes=workspace,
        # On CUDA, torch's optimizers work on all tensors at once.
        flat_bytes=np.maximum(flat, workspace) if profile.device == "cuda" else flat,
        churned_bytes=gradients * (gradients <= POOLED_BYTES),
        accumulate_seconds=_column(profile, "accumulate_seconds"),
        pass_seconds=np.zeros_like(gradients),
        reduce_seconds=gradients * _reduce_rate(profile, data_parallel, gradients.sum()),
        update_seconds=_column(profile, "update_seconds"),
    )


def _reduce_rate(profile: Profile, data_parallel: int, size_bytes: float) -> float:
    """All-reduce seconds per byte. In a ring of n ranks, each sends (n - 1) / n of the bytes twice."""
    if not profile.transfers:
        return 0.0
    sizes, seconds = zip(*((each.size_bytes, each.reduce_seconds) for each in profile.transfers), strict=True)
    rate = float(np.interp(size_bytes, sizes, seconds) / min(max(size_bytes, 1), sizes[-1]))
    return rate * (1 - 1 / data_parallel) / (1 - 1 / max(2, profile.gpus))


def _sharded(
    profile: Profile, plain: UpdateCosts, sharding: Sharding, reference: Sharding, data_parallel: int
) -> UpdateCosts:
    """The costs measured on the proxy model, scaled to each layer's trainable weights."""
    gradients, stage = plain.gradient_bytes, sharding.zero_stage
    scale = gradients / sharding.parameter_bytes
    width = 1.0 if sharding.precision == "fp32" else 0.5
    # ZeRO's state was measured sharded over `profile.gpus` ranks, and is now sharded over `data_parallel`.
    shift = (1 / data_parallel - 1 / profile.gpus) if stage else 0.0
    divided = gradients * (1 + width * (stage == 3)) + _column(profile, "optimizer_bytes")
    frozen = width * (_column(profile, "parameter_bytes") - gradients)
    passing = scale * max(0, sharding.pass_bytes - sharding.resting_bytes - sharding.bucket_bytes)
    updating = scale * max(0, sharding.update_bytes - sharding.resting_bytes - sharding.bucket_bytes)
    passing = np.maximum(0, passing + shift * gradients * width * (stage >= 2))
    updating = updating + shift * (gradients + plain.workspace_bytes)

    measured = _plain(profile, profile.gpus)
    whole = (measured.reduce_seconds + measured.update_seconds) * (
        sharding.update_seconds / max(reference.update_seconds, 1e-9)
    )
    whole += width * (plain.reduce_seconds - measured.reduce_seconds) + shift * plain.update_seconds
    return replace(
        plain,
        resting_bytes=frozen
        + np.maximum(scale * sharding.resting_bytes + shift * divided, divided / data_parallel),
        gradient_bytes=width * gradients,
        pass_bytes=passing,
        workspace_bytes=np.zeros_like(gradients),
        flat_bytes=np.maximum(0, updating - passing),
        churned_bytes=np.zeros_like(gradients),  # The proxy model's peaks already include them.
        accumulate_seconds=width * plain.accumulate_seconds,
        pass_seconds=scale * max(0.0, sharding.pass_seconds - width * reference.pass_seconds),
        reduce_seconds=np.zeros_like(gradients),
        update_seconds=np.maximum(whole, plain.update_seconds / data_parallel),
        bucket_bytes=sharding.bucket_bytes,
    )
