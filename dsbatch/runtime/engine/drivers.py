"""Stepping and resizing DeepSpeed's two engines. Their public setters alone do not make a resize safe."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from deepspeed import comm
from deepspeed.runtime.pipe.engine import PipelineEngine

from dsbatch.batch import Sizes

LossFn = Callable[[Any, Any], torch.Tensor]
Observer = Callable[[Any, Any], None]
"""Called with the output and the target of each test micro-batch, on the ranks that have both."""


class Driver(ABC):
    """What the monitor needs of an engine. Every method is called on all ranks, between steps."""

    in_flight = 1
    """Micro-batches whose activations this rank holds at once."""

    def __init__(self, engine: Any) -> None:
        self.engine = engine
        self.dtype: torch.dtype = engine.get_data_types()[0]
        self.data_rank: int = comm.get_rank(engine.data_parallel_group)

    @property
    def sizes(self) -> Sizes:
        engine = self.engine
        return Sizes(
            engine.train_micro_batch_size_per_gpu(),
            engine.gradient_accumulation_steps(),
            engine.dp_world_size,
        )

    def resize(self, sizes: Sizes) -> None:
        # In this order: the first alone would change the global batch.
        self.engine.set_train_micro_batch_size(sizes.micro_batch)
        self.engine.set_train_batch_size(sizes.global_batch)

    def full_step(self, batches: Iterator[Any]) -> float:
        """One optimizer step. The mean of the results over all ranks is the step's loss."""
        return self._step(batches, None)

    def short_step(self, batches: Iterator[Any], weights: Sequence[float], samples: int) -> float:
        """A step of fewer samples, in as many micro-batches as there are `weights` for their losses."""
        nominal, seen = self.sizes, self.engine.global_samples
        self.resize(Sizes(nominal.micro_batch, len(weights), nominal.data_parallel))
        try:
            return self._step(batches, weights)
        finally:
            self.resize(nominal)
            self.engine.global_samples = seen + samples  # It counted full micro-batches.

    @abstractmethod
    def evaluate(self, batches: Iterator[Any], count: int, observe: Observer) -> None:
        """Run `count` micro-batches of (input, target) forward in evaluation mode."""

    @abstractmethod
    def _step(self, batches: Iterator[Any], weights: Sequence[float] | None) -> float: ...


class PlainDriver(Driver):
    def __init__(self, engine: Any, loss_fn: LossFn) -> None:
        super().__init__(engine)
        self._loss_fn = loss_fn

    def evaluate(self, batches: Iterator[Any], count: int, observe: Observer) -> None:
        self.engine.eval()
        with torch.no_grad():
            for inputs, target in batches:
                observe(self.engine(inputs), target)

    def _step(self, batches: Iterator[Any], weights: Sequence[float] | None) -> float:
        engine, count = self.engine, self.sizes.accumulation
        if not engine.module.training:
            engine.train()
        total = torch.zeros((), device=engine.device)
        for number, batch in enumerate(batches):
            # The engine finds the boundary from all micro-batches so far, which is wrong after a resize.
            engine.set_gradient_accumulation_boundary(number == count - 1)
            loss = self._loss_fn(engine, batch)
            if weights:
                loss = loss.float() * weights[number]
            total += loss.detach()
            engine.backward(loss)
            engine.step()
        return total.item() / count


class PipelineDriver(Driver):
    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        self.in_flight = engine.num_stages - engine.stage_id
        # In fp32 at ZeRO 0, clipping counts only the first stage unless the others' parameters are marked.
        if engine.grid.get_slice_parallel_rank() == 0:
            for parameter in engine.module.parameters():
                if not getattr(parameter, "ds_pipe_replicated", False):
                    parameter.model_parallel = True

    def resize(self, sizes: Sizes) -> None:
        super().resize(sizes)
        self.engine.micro_batch_size = sizes.micro_batch
        self._forget_shapes()

    def evaluate(self, batches: Iterator[Any], count: int, observe: Observer) -> None:
        loss_fn = self.engine.module.loss_fn

        def observed(output: Any, target: Any) -> Any:
            observe(output, target)
            return loss_fn(output, target)

        with self._uneven(observed):
            self.engine.eval_batch(batches, num_micro_batches=count)

    def _step(self, batches: Iterator[Any], weights: Sequence[float] | None) -> float:
        if weights is None:
            return float(self.engine.train_batch(batches))
        loss_fn, upcoming = self.engine.module.loss_fn, iter(weights)

        def weighted(output: Any, target: Any) -> Any:  # The last stage meets the micro-batches in order.
            return (loss_fn(output, target) if loss_fn else output).float() * next(upcoming)

        with self._uneven(weighted):
            return float(self.engine.train_batch(batches))

    @contextmanager
    def _uneven(self, loss_fn: LossFn) -> Iterator[None]:
        """For micro-batches of several sizes: the stages announce each tensor's shape before they send it."""
        engine = self.engine
        usual = engine.dynamic_shape, engine.module.loss_fn
        engine.dynamic_shape, engine.module.loss_fn = True, loss_fn
        self._forget_shapes()
        try:
            yield
        finally:
            engine.dynamic_shape, engine.module.loss_fn = usual
            self._forget_shapes()

    def _forget_shapes(self) -> None:
        self.engine.reset_activation_shape()
        for slots in self.engine.pipe_buffers.values():
            slots[:] = [None] * len(slots)


def driver_for(engine: Any, loss_fn: LossFn | None) -> Driver:
    if isinstance(engine, PipelineEngine):
        return PipelineDriver(engine)
    if loss_fn is None:
        raise ValueError("A plain engine needs loss_fn(engine, batch), which returns a batch's mean loss.")
    return PlainDriver(engine, loss_fn)
