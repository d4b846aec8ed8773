"""What `attach_megatron` and `attach_pretrain` share: one attempt at a step of a Megatron-Core model."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import schedules
from torch import nn

from dsbatch.batch import Sizes
from dsbatch.integrations.megatron.compat import missing_internal, of_another_version
from dsbatch.integrations.megatron.features import JobSettings, features_of, only_measured
from dsbatch.integrations.megatron.recomputation import RecomputedLayers
from dsbatch.integrations.megatron.rollback import Rollback
from dsbatch.integrations.megatron.row_weights import RowWeights
from dsbatch.models.batch_norm import trains_batch_norm
from dsbatch.models.checkpointing import Block
from dsbatch.monitor.backend import ResizingBackend, StepConditions
from dsbatch.monitor.oom import Unproven, vote
from dsbatch.monitor.step_guard import StepGuard
from dsbatch.monitor.user_state import users_modules
from dsbatch.overrides import override
from dsbatch.policy.loss_kinds import APPROXIMATE
from dsbatch.records.step_breakdown import PipelinePosition


class MegatronBackend(ResizingBackend):
    """Make it on all ranks, and give it its sizes with `resize`."""

    _sizes: Sizes | None = None
    _rollback: Rollback | None = None
    _data_clause: str | None = None

    def __init__(self, chunks: list[nn.Module], optimizer: Any, flags: Any, loss_kind: str) -> None:
        """`chunks` are this rank's virtual stages, and `flags` the trainer's parsed arguments or None."""
        self.chunks = chunks
        self.loss_kind = loss_kind
        self.module = nn.ModuleList(chunks)
        self.device = next(self.module.parameters()).device
        self.outer_optimizer = optimizer
        self.optimizer = _inner_optimizer(optimizer)
        self._config = next(
            filter(None, (getattr(part, "config", None) for part in self.module.modules())), None
        )
        self._read_pipeline()
        self._read_features(flags)
        self._guard = StepGuard(self.ranks)
        self._row_weights: RowWeights | None = None
        self._during_passes = ExitStack()
        self.has_begun_update = False

    def _read_pipeline(self) -> None:
        self._stages: int = parallel_state.get_pipeline_model_parallel_world_size()
        self.position = PipelinePosition(parallel_state.get_pipeline_model_parallel_rank())
        self.in_flight = self._stages - self.position.stage
        self.is_last_stage = self.in_flight == 1
        if len(self.chunks) > 1:
            group = getattr(self._config, "microbatch_group_size_per_vp_stage", None) or self._stages
            self.in_flight += group - 1
            self.accumulation_multiple_of = group

    def _read_features(self, flags: Any) -> None:
        settings = JobSettings(self._config, getattr(self.chunks[0], "ddp_config", None), flags)
        missing = self.ranks.first_of_any(missing_internal(self.chunks))
        features = (
            only_measured(of_another_version(missing)) if missing else features_of(settings, self.loss_kind)
        )
        obstacle = features.obstacle
        if not obstacle and self.loss_kind != "approximate" and trains_batch_norm(self.module):
            obstacle = f"BatchNorm takes its statistics from a micro-batch. {APPROXIMATE}"
        self.obstacle = self.ranks.first_of_any(obstacle)
        """Why the micro-batch must stay, and the way out."""
        self.no_replay = self.ranks.first_of_any(features.no_replay)
        self.is_fixed = features.is_fixed
        self.recovers = not self.no_replay and self._stages == 1
        self.grows_by_prediction = not self.recovers and not self.is_fixed
        if self._stages > 1 and not self.is_fixed:
            self.untimed_part = "idle"
        self._recomputation = RecomputedLayers(nn.Module())
        # Megatron's checkpoint gives no gradient to a layer whose input needs none, as after frozen weights.
        has_frozen = not all(weight.requires_grad for weight in self.module.parameters())
        must_stay = features.keeps_recomputation or has_frozen or bool(users_modules(self.module))
        if not any(self.ranks.gather([must_stay])[0]):
            self._recomputation = RecomputedLayers(self.module)

    @property
    def sizes(self) -> Sizes:
        assert self._sizes
        return self._sizes

    @property
    def lr(self) -> float:
        return float(next((group["lr"] for group in self.outer_optimizer.param_groups), 0))

    def resize(self, sizes: Sizes) -> None:
        workspace = getattr(parallel_state, "_GLOBAL_MEMORY_BUFFER", None)
        if workspace and self._sizes and sizes.micro_batch < self._sizes.micro_batch:
            workspace.buffer.clear()  # It would keep the size of the largest micro-batch so far.
        self._sizes = sizes

    def checkpointed_blocks(self) -> list[Block]:
        return [] if self._recomputation.has_groups and not self.recovers else self._recomputation.blocks()

    def turn_on_checkpointing(self, undo: ExitStack) -> list[Block]:
        return self._recomputation.turn_on(undo)

    def forget_step(self) -> None:
        assert self._rollback
        self._rollback.restore()

    def share_of(self, loss: Any) -> torch.Tensor:
        """Its mean over all ranks is the last stage's `loss`. Reading it waits for the step on any stage."""
        own = loss * self._stages if self.is_last_stage else 0.0
        if isinstance(own, torch.Tensor) and own.device == self.device:
            return own.detach()
        return torch.full((), float(own), dtype=torch.float64, device=self.device)

    def run(
        self,
        work: Callable[[], Any],
        conditions: StepConditions,
        row_weights: RowWeights | None,
        data_finding: Callable[[], str | None] = lambda: None,
    ) -> Any:
        """Return the result of `work`, which runs the schedule. It may go on to `begin_update`.

        It raises `DroppedStep` on all ranks after an OOM that can be replayed, or a finding of `row_weights`.
        With `row_weights`, `data_finding` is asked too, after the passes.
        """
        self.has_begun_update = False
        self._row_weights = row_weights
        self._data_clause = None
        results = []

        def passes() -> None:
            with self._during_passes as undo:
                undo.enter_context(conditions.memory_limit)
                self.install(undo, row_weights)
                results.append(work())
            self._data_clause = data_finding() if row_weights else None
            self.begin_update()

        if self.recovers or row_weights:
            self._rollback = Rollback(self.chunks, self._config)
        if self.recovers:
            assert self._rollback
            self._guard.run(passes, self._rollback.drop_gradients, partial(self.timer.run, "idle"))
        else:
            passes()
        return results.pop()

    def install(self, undo: ExitStack, row_weights: RowWeights | None) -> None:
        """What the schedule needs each time that it runs."""
        self._recomputation.install(undo)
        if row_weights:
            row_weights.install(undo)
        if self.timer.is_running and not self.is_fixed:
            timed = {
                name: self.timer.timed("compute", getattr(schedules, name))
                for name in ("forward_step", "backward_step")
            }
            override(undo, schedules, **timed)
            if reduce := getattr(self._config, "finalize_model_grads_func", None):
                override(
                    undo, self._config, finalize_model_grads_func=self.timer.timed("collectives", reduce)
                )

    def begin_update(self) -> None:
        """It returns only if the passes have succeeded on all ranks."""
        if self.has_begun_update:
            return
        self._during_passes.close()
        clause = self._data_clause or (self._row_weights.finding() if self._row_weights else None)
        finding = Unproven(clause) if clause else None
        if self.recovers:
            if finding:
                raise finding
            self._guard.commit()
        elif self._row_weights:
            self.timer.run("idle", vote, self.ranks, False, finding)
        self.has_begun_update = True
        self.timer.go_on_in("optimizer")


def _inner_optimizer(optimizer: Any) -> torch.optim.Optimizer | None:
    """None if Megatron's optimizer has several."""
    parts = getattr(optimizer, "chained_optimizers", [optimizer])
    inner = getattr(parts[0], "optimizer", parts[0]) if len(parts) == 1 else None
    return inner if isinstance(inner, torch.optim.Optimizer) else None
