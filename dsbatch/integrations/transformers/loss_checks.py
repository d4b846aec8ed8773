"""Reading the loss of each micro-batch of a Trainer's step, between its forward and its backward."""

import math
from collections.abc import Callable, Sequence

import torch

from dsbatch.integrations.transformers.backend import TrainerBatch
from dsbatch.integrations.transformers.loss_proof import SEVERAL_BACKWARDS, LossProof, changed
from dsbatch.monitor.loss.reading import KeptLoss


class AsLoadedCheck:
    """A `LossCheck` that only reads."""

    def __init__(self, proof: LossProof, batches: Sequence[TrainerBatch]) -> None:
        self._proof, self._batches = proof, batches
        self._kept: list[KeptLoss] = []
        self.obstacle: str | None = None

    def before_backward(self, number: int, loss: torch.Tensor) -> torch.Tensor:
        batch = self._batches[number]
        tail = self._proof.reader.read(loss, batch.inputs, batch.samples)
        self.obstacle = self.obstacle or self._proof.obstacle_in(tail)
        self._kept.append(tail.kept)
        return loss.detach()

    def before_update(self) -> None:
        pass

    def teach(self) -> str | None:
        """Pass the readings to the proof. Returns why the loss cannot be regrouped, and the way out."""
        if self.obstacle or len(self._kept) != len(self._batches):
            return self._proof.learn(self.obstacle or SEVERAL_BACKWARDS, [])
        readings = [
            kept.full_reading(batch.inputs, batch.samples, step_sizes=batch.origin.step_sizes)
            for kept, batch in zip(self._kept, self._batches, strict=True)
        ]
        return self._proof.learn(None, readings)


class RegroupedCheck:
    """A `LossCheck` that weights each loss, and raises unless it follows the proven laws."""

    def __init__(
        self, proof: LossProof, batches: Sequence[TrainerBatch], check_state: Callable[[], None]
    ) -> None:
        self._proof, self._batches, self._check_state = proof, batches, check_state
        self._kept: list[KeptLoss] = []
        self.losses: list[torch.Tensor] = []
        """Each micro-batch's weighted loss."""

    def before_backward(self, number: int, loss: torch.Tensor) -> torch.Tensor:
        batch = self._batches[number]
        if len(self._kept) != number:
            raise self._proof.refuted(SEVERAL_BACKWARDS)
        tail = self._proof.reader.read(loss, batch.inputs, batch.samples)
        if obstacle := self._proof.obstacle_in(tail):
            raise self._proof.refuted(obstacle)
        if len(tail.kept.parts) != len(batch.weights):
            raise changed()
        self._kept.append(tail.kept)
        self.losses.append(tail.weigh_in_place(batch.weights))
        return self.losses[-1]

    def before_update(self) -> None:
        """The numbers are compared only now, so that the host waits for the device once in a step."""
        self._check_state()
        laws = self._proof.laws
        for number, (kept, batch) in enumerate(zip(self._kept, self._batches, strict=True)):
            amounts = [
                {law.targets or law.count: math.nan, law.count: amount}
                for law, amount in zip(laws, batch.amounts, strict=True)
            ]
            reading = kept.reading(amounts, batch.inputs, step_sizes=batch.origin.step_sizes)
            if reading.form != self._proof.form or not all(
                law.holds_in(reading, part) for part, law in enumerate(laws)
            ):
                raise changed()
            if all(law.constants_in(reading, part) is None for part, law in enumerate(laws)):
                self.losses[number] = torch.zeros_like(self.losses[number])  # A mean over nothing is NaN.
