"""The training loop's core: it feeds an engine, measures each step, and resizes between steps."""

import math
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from dsbatch.batch import Sizes, solve
from dsbatch.data.batches import on_device
from dsbatch.data.loader import DataPosition, IndexedLoader
from dsbatch.device.collectives import gather
from dsbatch.device.environment import report_micro_batch
from dsbatch.device.memory import make_meter
from dsbatch.errors import SettingError
from dsbatch.jobs.budget import Budget
from dsbatch.models.batch_norm import (
    has_batch_norm,
    lone_samples_on_running_statistics,
)
from dsbatch.monitor.backend import Backend
from dsbatch.monitor.controller import Controller, Reading
from dsbatch.monitor.loss_weights import LossWeights
from dsbatch.monitor.oom import DroppedStep
from dsbatch.monitor.snapshot import Snapshot
from dsbatch.records import json_io
from dsbatch.records.candidates import Candidate
from dsbatch.records.run import Step, StepLog, summary_of
from dsbatch.records.step_breakdown import BreakdownSampler

_SUMMARISED_STEPS = 100


def check_sizes(sizes: Sizes, backend: Backend, loader: IndexedLoader) -> None:
    if sizes.micro_batch % loader.group:
        raise SettingError(
            f"Micro-batch {sizes.micro_batch} is not a multiple of batch_norm_group, "
            f"{loader.group}. Change one."
        )
    if sizes.accumulation % (unit := backend.accumulation_unit):
        raise SettingError(
            f"Virtual stages cannot take accumulation {sizes.accumulation}. Use a multiple of {unit}."
        )
    if loader.drops_last and sizes.global_batch > loader.length:
        raise SettingError(
            f"The dataset's {loader.length} samples do not fill a step. Lower the global batch."
        )


class Monitor:
    """Made by `attach`. All ranks must make the same calls in the same order."""

    def __init__(
        self,
        backend: Backend,
        loader: IndexedLoader,
        weigher: LossWeights | None,
        output_dir: Path | None,
        budget: Budget | None,
        pacer: Any,
    ) -> None:
        self._backend, self._loader, self._weigher = backend, loader, weigher
        self._log = StepLog(output_dir) if output_dir else None
        self._has_budget, self._pacer = budget is not None, pacer
        self._elasticity = elasticity = pacer and pacer.elasticity
        self._step, self._place = 0, DataPosition()
        self._snapshot = Snapshot(backend.module, backend.device) if backend.recovers else None
        self._recent: deque[Step] = deque(maxlen=_SUMMARISED_STEPS)
        sizes = self._last_sizes = self.sizes
        self._ladder = (
            elasticity.ladder(sizes.global_batch, sizes.data_parallel, loader.length, loader.group)
            if elasticity
            else []
        )
        [normalising] = gather([has_batch_norm(backend.module.modules())])
        self._governor = Controller(
            backend, make_meter(), budget, 2 if any(normalising) else 1, loader.group, self._ladder
        )
        if self._ladder and sizes.per_rank not in self._ladder:
            self._go_near(sizes.global_batch, sizes.micro_batch, "range", "the nearest in the elastic range")

    @property
    def sizes(self) -> Sizes:
        return self._backend.sizes

    @property
    def steps_done(self) -> int:
        return self._step

    @property
    def epochs_done(self) -> int:
        return self._place.epoch

    @property
    def paced_steps(self) -> int | None:
        """How far the learning-rate schedule has come, where it counts samples."""
        return self._pacer.samples // self._pacer.reference if self._pacer else None

    def steps_until(self, epochs: int) -> int:
        """All steps of a run of so many epochs, if the sizes stay as they are."""
        length, total, place = self._loader.length, self.sizes.global_batch, self._place
        whole = math.floor if self._loader.drops_last else math.ceil
        in_this_epoch, later = whole((length - place.position) / total), epochs - place.epoch - 1
        return self._step + (in_this_epoch + later * whole(length / total) if later >= 0 else 0)

    def epoch(self) -> Iterator[Step]:
        """Train to the end of the current epoch, and yield the record of each optimizer step."""
        epoch = self._place.epoch
        while self._place.epoch == epoch:
            record = self._train()
            self._step, self._place = self._step + 1, self._loader.after(self._place, self._last_sizes)
            if self._log:
                self._log.append(record)
            self._backend.announce(record)
            self._recent.append(record)
            yield record

    def summary(self) -> dict[str, Any]:
        """The speed over the last 100 steps, and each rank's mean seconds in each part of one."""
        return {"steps": self._step, **summary_of(list(self._recent))}

    def resize(
        self,
        *,
        micro_batch: int | None = None,
        accumulation: int | None = None,
        global_batch: int | None = None,
    ) -> None:
        """Use these sizes from the next step on, for as long as they fit.

        A micro-batch alone keeps the global batch. Either of the others alone keeps the micro-batch.
        """
        asked = {"micro_batch": micro_batch, "accumulation": accumulation, "global_batch": global_batch}
        given = {name: size for name, size in asked.items() if size is not None}
        if not given:
            raise SettingError("resize needs a micro_batch, an accumulation or a global_batch.")
        if len(given) == 1:
            kept = "micro_batch" if micro_batch is None else "global_batch"
            given[kept] = getattr(self.sizes, kept)
        sizes, elastic = solve(self.sizes.data_parallel, **given), self._elasticity
        if elastic and not elastic.low <= sizes.global_batch <= elastic.high:
            raise SettingError(
                f"Global batch {sizes.global_batch} is outside the elastic range. "
                f"Give one from {elastic.low} to {elastic.high}."
            )
        check_sizes(sizes, self._backend, self._loader)
        self._governor.hold(sizes)

    def expect(self, predictions: Sequence[Candidate], most_micro_batch: int | None = None) -> None:
        """Start from a plan's predictions, which measured steps overrule, and keep to a limit."""
        self._governor.expect([each for each in predictions if each.global_batch == self.sizes.global_batch])
        self._governor.most = most_micro_batch or math.inf

    def time_every_step(self) -> None:
        """Measure the parts of each step, and not of a sample of them. That slows short steps on a GPU."""
        self._governor.sampler = BreakdownSampler(period_seconds=0)

    def state_dict(self) -> dict[str, int]:
        """The position, counted in samples. It is the same on all ranks, and suits any sizes."""
        pacer = self._pacer
        return {
            "format": json_io.FORMAT,
            "step": self._step,
            **vars(self._place),
            "dataset_length": self._loader.length,
            "seed": self._loader.seed if self._loader.shuffle else -1,
            **self._last_sizes.as_dict(),
            "scheduled_samples": pacer.samples if pacer else 0,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from there. Later steps are dropped from `steps.jsonl`, as they will be taken again."""
        own = self.state_dict()
        if not isinstance(state, Mapping) or any(type(state.get(key)) is not int for key in own):
            raise SettingError("That is not a monitor's state. Pass what monitor.state_dict() returned.")
        for key in ("format", "dataset_length", "seed"):
            if state[key] != own[key]:
                raise SettingError(
                    f"The saved position is for {key} {state[key]}, not {own[key]}, and would point at other "
                    "samples. Resume with the same data, seed and shuffle."
                )
        self._step, self._place = state["step"], DataPosition(state["epoch"], state["position"])
        self._last_sizes = last = Sizes(state["micro_batch"], state["accumulation"], state["data_parallel"])
        message = "the run was resumed at other sizes"
        if self._pacer:
            taken = self._place.epoch * self._loader.length + self._place.position
            self._pacer.samples = state["scheduled_samples"] or taken
        if self._has_budget:  # The saved micro-batch is known to fit, and the config's is not.
            total = last.global_batch if self._pacer else self.sizes.global_batch
            self._go_near(total, last.micro_batch, "resume", message)
        self._governor.change = {"reason": "resume", "message": message}
        if self._log:
            self._log.keep(self._step)

    def _go_near(self, global_batch: int, micro_batch: int, reason: str, message: str) -> None:
        share = max(1, global_batch // self.sizes.data_parallel)
        share = min(self._ladder or [share], key=lambda rung: abs(math.log(rung / share)))
        self._governor.go_near(share, micro_batch, reason, message)

    def _train(self) -> Step:
        if (
            self._loader.drops_last
            and self._loader.samples(self._place, self.sizes) < self.sizes.global_batch
        ):
            self._place = DataPosition(self._place.epoch + 1)  # The global batch has grown past what is left.
        start, governor, replays = time.perf_counter(), self._governor, 0
        governor.before_step(self._step)
        if self._snapshot:
            self._snapshot.take()
        while True:
            sizes = self.sizes
            samples = self._loader.samples(self._place, sizes)
            try:
                reading, lr = self._attempt(sizes, samples)
                break
            except DroppedStep as dropped:
                rank = dropped.rank
            assert self._snapshot
            self._backend.forget_step()
            self._snapshot.restore()
            governor.after_failure(self._step, rank)
            replays += 1
        changed, self._last_sizes = sizes != self._last_sizes, sizes
        return Step(
            step=self._step,
            epoch=self._place.epoch,
            loss=reading.loss if math.isfinite(reading.loss) else None,
            lr=lr,
            seconds=time.perf_counter() - start,
            samples=samples,
            **sizes.as_dict(),
            peak_bytes=reading.peak_bytes,
            budget_bytes=list(governor.budgets),
            change=governor.change if changed and (self._step or replays) else None,
            replays=replays,
            split_seconds=reading.split_seconds,
            split_estimated=reading.split_estimated,
            skipped=reading.skipped,
        )

    def _attempt(self, sizes: Sizes, samples: int) -> tuple[Reading, float]:
        """The step's measurements, and the learning rate that it used."""
        backend, loader, place = self._backend, self._loader, self._place
        shares = loader.shares(place, sizes)
        is_typical = samples == min(sizes.global_batch, loader.length)
        report_micro_batch(sizes.micro_batch)
        with ExitStack() as stack:
            own_samples = sum(len(share.indices) for share in shares)
            reading = stack.enter_context(self._governor.measuring(own_samples, is_typical))
            if self._pacer:
                stack.enter_context(self._pacer.step(sizes.global_batch, samples))
            batches, weights = loader.batches(place, sizes, shares), None
            if samples < sizes.global_batch:
                weights = [share.weight for share in shares]
                if sizes.micro_batch > 1:
                    stack.enter_context(lone_samples_on_running_statistics(backend.module))
            if self._weigher:
                made, weights = backend.timer.run("data", self._weigher.weigh, batches, shares)
                batches = iter(made)
            lr, moved = backend.lr, (on_device(each, backend.device, backend.dtype) for each in batches)
            reading.own_loss = backend.step(backend.timer.each("data", moved), weights, samples)
        return reading, lr
