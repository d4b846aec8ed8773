"""The training loop's core: it feeds an engine, measures each step, and resizes between steps."""

import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from torch import distributed

from dsbatch.batch import Sizes, divisors, solve
from dsbatch.data.batches import fetch, on_device
from dsbatch.data.datasets import check_map_style
from dsbatch.data.sampling import Share, deal, epoch_order
from dsbatch.jobs.budget import Budget
from dsbatch.models.normalisation import has_batch_norm, lone_samples_on_running_statistics
from dsbatch.records import Candidate, Step, append_step
from dsbatch.runtime.collectives import gather
from dsbatch.runtime.engine.drivers import Driver, LossFn, driver_for
from dsbatch.runtime.governor import Governor
from dsbatch.runtime.memory import make_meter


def attach(
    engine: Any,
    dataset: Any,
    *,
    loss_fn: LossFn | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    shuffle: bool = True,
    seed: int = 0,
    output_dir: str | os.PathLike[str] | None = None,
    mode: str = "hold",
    memory_budget: Any = None,
) -> "Monitor":
    """Take over the feeding and stepping of a DeepSpeed engine. Call it on every rank.

    Args:
        dataset: has `__len__` and `__getitem__`. For a pipeline, a sample is (input, target).
        loss_fn: `loss_fn(engine, batch)` runs the forward pass and returns the mean loss. A pipeline
            has its own, and needs none.
        output_dir: where rank 0 writes `steps.jsonl`.
        memory_budget: a size, a share or a schedule, per rank. With none, sizes change only by hand.
    """
    if mode != "hold":
        raise ValueError(f'There is no mode {mode!r}. Use "hold".')
    check_map_style(dataset)
    return Monitor(
        driver_for(engine, loss_fn),
        dataset,
        collate_fn=collate_fn,
        seed=seed if shuffle else None,
        output_dir=Path(output_dir) if output_dir is not None and distributed.get_rank() == 0 else None,
        budget=None if memory_budget is None else Budget.parse(memory_budget),
    )


class Monitor:
    """Made by `attach`. All ranks must make the same calls in the same order."""

    def __init__(
        self,
        driver: Driver,
        dataset: Any,
        *,
        collate_fn: Callable[[list[Any]], Any] | None,
        seed: int | None,
        output_dir: Path | None,
        budget: Budget | None,
    ) -> None:
        self._driver = driver
        self._dataset = dataset
        self._collate_fn = collate_fn
        self._seed = seed
        self._output_dir = output_dir
        self._step = self._epoch = self._position = 0
        self._last_micro_batch = self.sizes.micro_batch

        [normalising] = gather([has_batch_norm(driver.engine.module.modules())])
        per_rank = self.sizes.micro_batch * self.sizes.accumulation
        least = min(2, per_rank) if any(normalising) else 1
        choices = [size for size in divisors(per_rank) if size >= least]
        self._governor = Governor(driver, make_meter(), budget, choices)

    @property
    def sizes(self) -> Sizes:
        return self._driver.sizes

    def epoch(self) -> Iterator[Step]:
        """Train to the end of the current epoch, and yield the record of each optimizer step."""
        length, epoch = len(self._dataset), self._epoch
        order = range(length) if self._seed is None else epoch_order(length, self._seed, epoch)
        while self._epoch == epoch:
            indices = order[self._position : self._position + self.sizes.global_batch]
            record = self._train([int(index) for index in indices])
            self._step += 1
            self._position += record.samples
            if self._position == length:
                self._epoch, self._position = epoch + 1, 0
            if self._output_dir:
                append_step(self._output_dir, record)
            yield record

    def resize(self, *, micro_batch: int) -> None:
        """Use this micro-batch from the next step on, for as long as it fits. The global batch stays."""
        sizes = self.sizes
        self._governor.hold(
            solve(sizes.data_parallel, global_batch=sizes.global_batch, micro_batch=micro_batch)
        )

    def expect(self, predictions: Sequence[Candidate]) -> None:
        """Start from a plan's predictions for this layout. Measured steps overrule them."""
        self._governor.expect(predictions)

    def _train(self, indices: list[int]) -> Step:
        start = time.perf_counter()
        driver, governor = self._driver, self._governor
        change, budgets = governor.before_step(self._step)
        sizes, lr = self.sizes, float(driver.engine.get_lr()[0])
        shares = deal(indices, sizes.micro_batch, sizes.data_parallel, driver.data_rank)
        is_typical = len(indices) == min(sizes.global_batch, len(self._dataset))

        with governor.measuring(sum(len(share.indices) for share in shares), budgets, is_typical) as reading:
            if len(indices) == sizes.global_batch:
                reading.loss = driver.full_step(self._batches(shares))
            else:
                guarded = lone_samples_on_running_statistics(driver.engine.module)
                with guarded if sizes.micro_batch > 1 else nullcontext():
                    weights = [share.weight for share in shares]
                    reading.loss = driver.short_step(self._batches(shares), weights, len(indices))

        changed, self._last_micro_batch = sizes.micro_batch != self._last_micro_batch, sizes.micro_batch
        return Step(
            step=self._step,
            epoch=self._epoch,
            loss=reading.loss if math.isfinite(reading.loss) else None,
            lr=lr,
            seconds=time.perf_counter() - start,
            samples=len(indices),
            **sizes.as_dict(),
            peak_bytes=reading.peak_bytes,
            budget_bytes=budgets,
            change=change if changed and self._step else None,
        )

    def _batches(self, shares: list[Share]) -> Iterator[Any]:
        for share in shares:
            batch = fetch(self._dataset, share.indices, self._collate_fn)
            yield on_device(batch, self._driver.engine.device, self._driver.dtype)
