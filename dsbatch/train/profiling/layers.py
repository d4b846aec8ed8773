"""Each layer's time and memory. The ranks divide the layers round-robin, and measure them in parallel."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean, median
from typing import Any

import torch
from torch import distributed
from torch.utils._pytree import tree_map_only

from dsbatch.cost_model.profile import Passes, Weights
from dsbatch.device.activations import state_bytes
from dsbatch.device.environment import report_micro_batch
from dsbatch.device.memory import make_meter
from dsbatch.device.saved_tensors import SavedStorages
from dsbatch.device.timer import now, seconds_of
from dsbatch.errors import is_out_of_memory, one_line
from dsbatch.integrations.deepspeed.accelerator import current_device, world
from dsbatch.integrations.deepspeed.startup import DTYPES
from dsbatch.job_files.settings import Settings
from dsbatch.models.calling import tensors_of
from dsbatch.models.deferred_gradients import DeferredGradients
from dsbatch.models.dry_run import DryRun
from dsbatch.models.layers import Layer
from dsbatch.models.lazy_model import LazyModel
from dsbatch.monitor.oom import raises_oom
from dsbatch.tensors import bytes_of

_STRIDE = 4
_MAX_ROUNDS = 9
_Key = tuple[Settings, int, int]
"""Settings, micro-batch and layer."""


class LayerProfiler:
    """Profiles copies of the layers, so the job's weights do not change. Call each method on all ranks."""

    def __init__(self, lazy_model: LazyModel, dry_run: DryRun, *, divides_layers: bool = True) -> None:
        self._lazy_model, self._dry_run, self._count = lazy_model, dry_run, len(lazy_model.layers)
        self._device, self._meter = current_device(), make_meter(current_device())
        self._layers: dict[int, Layer] = {}
        for index in (
            range(distributed.get_rank(), self._count, distributed.get_world_size()) if divides_layers else ()
        ):
            self._layers[index] = self._build(index)
        self._memory: dict[_Key, tuple[int, int, int]] = {}
        self._times: dict[_Key, list[tuple[float, float, float]]] = defaultdict(list)
        self._cold_times: dict[_Key, tuple[float, float, float]] = {}
        self.failures: dict[Settings, str] = {}
        self._size, self._per_rank = 1, 0
        self._deferred = DeferredGradients(lambda: self._per_rank / self._size)

    def defer_gradients(self, per_rank: int) -> None:
        """Time apart the weight gradients that a step of `per_rank` samples would defer."""
        self._per_rank = per_rank
        self._deferred.install(module for layer in self._layers.values() for module in layer.modules())

    def weights(self, make_optimizer: Callable[[list[Any]], Any], clips: bool) -> list[Weights]:
        found = {index: self._weights(layer, make_optimizer, clips) for index, layer in self._layers.items()}
        _keep_busy_until_all_arrive()
        merged = _merged(found)
        return [merged[index] for index in range(self._count)]

    def measure_memory(
        self, variants: Sequence[Settings], sizes: Sequence[int], budget: int, pass_seconds: float
    ) -> list[int]:
        """Measure the memory of each forward and backward, which warms it up. Returns the sizes that fit.

        The need of a much larger size is overestimated, so it is approached through sizes in between.
        From the third size on, a smaller one is taken if a pass would last longer than `pass_seconds`.
        """
        reached: list[int] = []
        pending = list(sizes)
        while pending:
            if reached[1:] and (quick := self._quick_size(reached, pending[0], pass_seconds)) < pending[0]:
                if quick == reached[-1]:
                    break
                pending = [quick]
            size = pending[0]
            fits = not reached or self._should_fit(reached[-1], size, budget)
            if not all(world().gather([fits])[0]):
                if size <= _STRIDE * reached[-1]:
                    break
                pending.insert(0, _STRIDE * reached[-1])
                continue
            report_micro_batch(size)
            fits = not raises_oom(partial(self._measure_memory_at, variants, size))
            self.failures = _merged(self.failures)
            if not all(world().gather([fits])[0]):
                break
            reached.append(pending.pop(0))
        return reached

    def passes(self, variants: Sequence[Settings], sizes: Sequence[int], seconds: float) -> list[Passes]:
        """Time forward and backward in rounds, so that a drift in the machine's speed affects all equally."""
        variants = [variant for variant in variants if variant not in self.failures]
        self._regrow_heap(variants[0], sizes[-1])
        start = now()
        for done in range(1, _MAX_ROUNDS + 1):
            # Activation checkpointing is never faster, so one round is enough for it.
            for variant in (
                each for each in variants if done == 1 or each == variants[0] or not each.checkpointing
            ):
                self._configure(variant)
                for size in sizes:
                    for index in self._layers:
                        # After an OOM, the other rounds' timings are used.
                        raises_oom(partial(self._time_pass, index, variant, size))
            _keep_busy_until_all_arrive()
            if max(world().gather([(now() - start) * (done + 0.5) / done])[0]) > seconds:
                break
        timed = {key: self._times[key] or [self._cold_times[key]] for key in self._memory}
        medians = {key: list(map(median, zip(*times, strict=True))) for key, times in timed.items()}
        figures = _merged(
            {key: (*both, *self._memory[key], later) for key, (*both, later) in medians.items()}
        )
        return [
            Passes(
                variant.precision,
                variant.channels_last,
                variant.checkpointing,
                *(
                    [
                        [figures[variant, size, index][column] for size in sizes]
                        for index in range(self._count)
                    ]
                    for column in range(6 if self._per_rank else 5)
                ),
            )
            for variant in variants
        ]

    def whole_model_seconds(self, variant: Settings, size: int) -> float:
        """This rank's time for the whole model, a layer at a time. It needs `divides_layers=False`."""
        for index in range(self._count):
            self._layers = {index: self._build(index)}
            self._configure(variant)
            for _ in range(3):
                raises_oom(partial(self._time_pass, index, variant, size))
        self._layers = {}
        _keep_busy_until_all_arrive()
        return sum(median(map(sum, times)) for times in self._times.values())

    def _build(self, index: int) -> Layer:
        return self._lazy_model.build(index, as_copy=True).to(self._device).train()

    def _weights(self, layer: Layer, make_optimizer: Callable[[list[Any]], Any], clips: bool) -> Weights:
        all_bytes = sum(map(bytes_of, (*layer.parameters(), *layer.buffers())))
        if not (trainable := [parameter for parameter in layer.parameters() if parameter.requires_grad]):
            return Weights(all_bytes, 0, 0, 0.0, 0, 0.0)
        gradients = [torch.full_like(parameter, 1e-3) for parameter in trainable]
        for parameter, gradient in zip(trainable, gradients, strict=True):
            parameter.grad = gradient
        optimizer = make_optimizer(trainable)

        def update() -> None:
            if clips:
                torch.nn.utils.clip_grad_norm_(trainable, 1e9)
            optimizer.step()

        gradient_bytes = sum(parameter.nbytes for parameter in trainable)
        # The first update allocates the optimizer state, which may fit under ZeRO and not on one rank.
        if raises_oom(update):
            return Weights(all_bytes, gradient_bytes, 2 * gradient_bytes, 0.0, gradient_bytes, 0.0)
        workspace_bytes = self._growth(update)
        update_seconds = fmean(seconds_of(update) for _ in range(2))
        pairs = list(zip(gradients, trainable, strict=True))
        adding = min(seconds_of(lambda: [a.add_(b.detach(), alpha=1e-9) for a, b in pairs]) for _ in range(2))
        kept = state_bytes(optimizer, trainable[0].device)
        return Weights(all_bytes, gradient_bytes, kept, update_seconds, workspace_bytes, adding)

    def _quick_size(self, reached: Sequence[int], wanted: int, seconds: float) -> int:
        """`wanted`, or the last size doubled while the samples' part of a pass stays under `seconds`."""
        first, size = reached[0], reached[-1]
        low, high = (
            sum(sum(times) for (_, at, _), times in self._cold_times.items() if at == each)
            for each in (first, size)
        )
        variants = max(1, len({variant for variant, _, _ in self._cold_times}))
        per_sample = max(world().gather([(high - low) / variants / (size - first)])[0])
        if per_sample * wanted <= seconds:
            return wanted
        while 2 * size * per_sample <= seconds:
            size *= 2
        return size

    def _should_fit(self, known: int, size: int, budget: int) -> bool:
        """True if `size` should fit, judging by the `known` size.

        On a CPU, an allocation that is too large raises no error: the kernel's OOM killer ends the process.
        """
        self._meter.release()
        needs = [sum(figures) for (_, at, _), figures in self._memory.items() if at == known]
        gradients = max(
            (sum(p.nbytes for p in layer.parameters()) for layer in self._layers.values()), default=0
        )
        most = max(needs, default=0)
        need = most + 1.5 * max(0, most - gradients) * (size / known - 1)
        return self._meter.held_bytes() + need < min(budget, 0.9 * self._meter.reachable_bytes())

    def _measure_memory_at(self, variants: Sequence[Settings], size: int) -> None:
        for variant in variants:
            if variant in self.failures:
                continue
            try:
                self._configure(variant)
                for index in self._layers:
                    self._memory[variant, size, index] = self._measure_pass_memory(index, variant, size)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                self.failures[variant] = one_line(error)

    def _measure_pass_memory(self, index: int, variant: Settings, size: int) -> tuple[int, int, int]:
        layer, value = self._layers[index], self._input(index, variant, size)
        given = {tensor.untyped_storage().data_ptr() for tensor in tensors_of(value)}
        held_bytes = output_bytes = 0

        def run() -> None:
            nonlocal held_bytes, output_bytes
            outputs = tensors_of(layer(value))
            saved = {storage.data_ptr(): storage.nbytes() for storage in SavedStorages(layer).new_in(outputs)}
            held = {
                storage.data_ptr(): storage.nbytes() for storage in (t.untyped_storage() for t in outputs)
            }
            held_bytes = sum(amount for address, amount in (held | saved).items() if address not in given)
            output_bytes = sum(tensor.nbytes for tensor in outputs)
            _backward(outputs)()
            self._deferred.compute()

        start, growth = now(), self._growth(run)
        self._cold_times[variant, size, index] = (now() - start) / 3, (now() - start) * 2 / 3, 0.0
        return held_bytes, max(0, growth - held_bytes), output_bytes

    def _regrow_heap(self, variant: Settings, size: int) -> None:
        """Take back the memory that measuring released, or the first layer to need it would seem slow."""
        if self._layers:
            index = max(self._layers, key=lambda each: sum(self._memory[variant, size, each]))
            self._configure(variant)
            raises_oom(partial(self._time_pass, index, variant, size))
            self._times.clear()

    def _time_pass(self, index: int, variant: Settings, size: int) -> None:
        value = self._input(index, variant, size)
        start = now()
        outputs = tensors_of(self._layers[index](value))
        forward_seconds = now() - start
        backward_seconds = seconds_of(_backward(outputs))
        start = now()
        deferred_seconds = now() - start if self._deferred.compute() else 0.0
        self._times[variant, size, index].append((forward_seconds, backward_seconds, deferred_seconds))

    def _growth(self, work: Callable[[], None]) -> int:
        self._meter.release()
        before = self._meter.held_bytes()
        self._meter.start_step()
        work()
        return max(0, self._meter.peak_bytes() - before)

    def _configure(self, variant: Settings) -> None:
        for layer in self._layers.values():
            layer.to(DTYPES[variant.precision]).configure(variant)

    def _input(self, index: int, variant: Settings, size: int) -> Any:
        def prepare(tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.is_floating_point():
                return tensor.to(self._device).clone()
            is_channels_last = index > 0 and variant.is_channels_last(index - 1) and tensor.dim() == 4
            leaf = tensor.to(self._device, DTYPES[variant.precision]).detach().requires_grad_(index > 0)
            return leaf.clone(
                memory_format=torch.channels_last if is_channels_last else torch.contiguous_format
            )

        self._size = size
        return tree_map_only(torch.Tensor, prepare, self._dry_run.input_of(index, size))


def _backward(outputs: list[torch.Tensor]) -> Callable[[], None]:
    learning = [output for output in outputs if output.requires_grad]
    gradients = [torch.full_like(output, 1e-3) for output in learning]
    return lambda: torch.autograd.backward(learning, gradients) if learning else None


def _keep_busy_until_all_arrive() -> None:
    """A barrier at which early CPU ranks keep their cores busy.

    An idle core would change the caches and clock speeds of the ranks that are still timing.
    """
    arrived = distributed.all_reduce(torch.zeros(1, device=current_device()), async_op=True)
    if current_device().type == "cpu":
        matrix = torch.ones(512, 512)
        while not arrived.is_completed():
            matrix @ matrix
    arrived.wait()


def _merged(own: dict[Any, Any]) -> dict[Any, Any]:
    return {key: value for part in world().gather_objects(own) for key, value in part.items()}
