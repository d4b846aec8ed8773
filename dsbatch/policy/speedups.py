"""The speed-ups that a step can run with, and what each costs in memory."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from dsbatch.errors import SettingError, did_you_mean

CHECKPOINTING = "checkpointing"
CHUNKED_LOSS = "chunked_loss"
PACKING = "packing"
ZERO = "zero"
NAMES = CHECKPOINTING, CHUNKED_LOSS, PACKING, ZERO
AUTO = "auto"
QUARTERS = 4


class Speedups(NamedTuple):
    """How one step runs."""

    plain_layers: int = 0
    """The layers that keep their activations. The others are checkpointed."""
    chunks_loss: bool = False
    packs: bool = False
    reduces_once: bool = False
    gathered_quarters: int = 0
    """How much of the weights ZeRO 3 keeps gathered for the whole step."""


class LayerMemory(NamedTuple):
    """The activations of the largest layer, in one micro-batch."""

    saved_bytes: float = 0
    tokens: float = 1
    length: float = 1


@dataclass(frozen=True)
class SpeedupOffer:
    """What the job allows in the coming step. It is the same on all ranks."""

    names: frozenset[str] = frozenset()
    is_timed: bool = True
    """False if the user has named the speed-ups, so that they stay on whatever they give."""
    layers: int = 0
    own_plain_layers: int = 0
    """Those that the job itself does not checkpoint."""
    measured_layers: int = 0
    """`layer_memory` covers that many plain layers."""
    layer_memory: LayerMemory = LayerMemory()  # noqa: RUF009
    head_bytes: int = 0
    """The gradient of the head, which the chunked loss makes during forward."""
    chunk_bytes: float = 0
    """All that the chunked loss holds at once."""
    gradient_bytes: int = 0
    """All gradients, unsharded. It is 0 if they cannot be reduced once a step."""
    weight_bytes: int = 0
    """All weights, unsharded. It is 0 if they cannot be kept gathered."""
    has_fused_head: bool = False
    """True if the job's own loss has no logits. Otherwise packing needs the chunked loss."""
    has_prefetch_trace: bool = False
    """True at ZeRO 3, where the step after a change of the checkpointed layers is slow."""

    @property
    def own(self) -> Speedups:
        """The job as it was written."""
        return Speedups(self.own_plain_layers)

    def leanest(self, names: Iterable[str]) -> Speedups:
        """The setting that takes the least memory with these speed-ups."""
        allowed = self.names.intersection(names)
        return Speedups(
            plain_layers=0 if CHECKPOINTING in self.names else self.own_plain_layers,
            chunks_loss=CHUNKED_LOSS in allowed,
            packs=PACKING in allowed and (CHUNKED_LOSS in allowed or self.has_fused_head),
        )

    def names_in(self, speedups: Speedups) -> list[str]:
        is_on = {
            CHECKPOINTING: speedups.plain_layers != self.own_plain_layers,
            CHUNKED_LOSS: speedups.chunks_loss,
            PACKING: speedups.packs,
            ZERO: speedups.reduces_once or speedups.gathered_quarters > 0,
        }
        return [name for name in NAMES if is_on[name]]


NO_SPEEDUPS = SpeedupOffer()


def parse_speedups(speedups: Any) -> frozenset[str] | None:
    """The names that the user has listed, or None for "auto"."""
    if speedups == AUTO:
        return None
    if not isinstance(speedups, list | tuple | set | frozenset):
        raise SettingError(f'speedups is {speedups!r}. Give "auto", or a list such as ["{CHECKPOINTING}"].')
    for name in speedups:
        if name not in NAMES:
            raise SettingError(f"There is no speed-up {name!r}. {did_you_mean(str(name), NAMES)}")
    return frozenset(speedups)


def described_speedups(names: frozenset[str] | None) -> str:
    """What `parse_speedups` has returned, as text that is the same in every process."""
    return AUTO if names is None else str(sorted(names))
