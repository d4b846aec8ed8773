"""Which speed-ups a job allows, and running a step with those that the policy has chosen."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from dsbatch.integrations.deepspeed import fewer_collectives
from dsbatch.integrations.guard import READS_RELEASED_WEIGHTS, FailedPass, PassGuard, errors_as_findings
from dsbatch.integrations.speedups.absent_logits import AbsentLogits
from dsbatch.integrations.speedups.findings import Unfit, has_users_gradient_hooks
from dsbatch.integrations.speedups.layers import LayerCheckpointing
from dsbatch.integrations.speedups.model_calls import ModelCalls
from dsbatch.monitor.oom import DroppedStep, Unproven
from dsbatch.monitor.shared_path import OtherPath
from dsbatch.monitor.snapshot import Snapshot
from dsbatch.monitor.user_state import UserState
from dsbatch.policy.pause import Pause
from dsbatch.policy.shape_model import Load
from dsbatch.policy.speedups import (
    CHECKPOINTING,
    CHUNKED_LOSS,
    NAMES,
    NO_SPEEDUPS,
    PACKING,
    QUARTERS,
    ZERO,
    LayerMemory,
    SpeedupOffer,
    Speedups,
)

_OF_MODEL_CALLS = {CHUNKED_LOSS, PACKING}
_NO_ZERO = "it needs ZeRO 2 or 3 on several ranks, and at ZeRO 2 no offload or gradients in another precision"


class SpeedupControl:
    """Make it, and call its methods, on all ranks. For each attempt, call `offer` and then `choose`."""

    def __init__(self, guard: PassGuard, asked: frozenset[str] | None) -> None:
        """`asked` has the speed-ups that the user has named, or is None if they are to be timed."""
        self._engine = guard.engine
        self._guard = guard
        self._ranks = guard.ranks
        self._asked = asked
        self._layers = LayerCheckpointing(guard.module)
        self._calls = ModelCalls(guard.engine, guard.module)
        self._gradient_bytes = self._weight_bytes = 0
        if guard.zero_stage:
            self._gradient_bytes = fewer_collectives.unsharded_gradient_bytes(guard.engine)
            self._weight_bytes = fewer_collectives.unsharded_weight_bytes(guard.engine)
        self._offer = NO_SPEEDUPS
        self._choice = Speedups()
        self._step = 0
        self._pause = Pause()
        self.loads: Sequence[Load] = ()
        """This rank's micro-batches in the coming step. A placeholder has no tokens."""
        self._is_loss_proven = False
        self._proven_pack_tokens = 0
        self.obstacles: dict[str, str] = {}
        """Why a speed-up is off for good, by its name. It is the same on all ranks."""
        if not guard.can_drop:
            self.rule_out_all("this engine cannot replay a step")
        elif not self._gradient_bytes and not self._weight_bytes:
            self.obstacles[ZERO] = _NO_ZERO
        if asked and CHUNKED_LOSS not in asked and not self._calls.has_fused_head:
            self.obstacles.setdefault(PACKING, f'it needs "{CHUNKED_LOSS}" too, or the fused head of TRL')

    @property
    def candidates(self) -> frozenset[str]:
        return frozenset(NAMES if self._asked is None else self._asked) - self.obstacles.keys()

    @property
    def notes(self) -> list[str]:
        """On the speed-ups that the user has named, and does not get."""
        refused = (name for name in self.obstacles if name in (self._asked or ()))
        return [f'The speed-up "{name}" is off, as {self.obstacles[name]}.' for name in refused]

    @property
    def is_on(self) -> bool:
        """True if the step does not run as the job was written."""
        return self._choice != self._offer.own

    @property
    def reduces_once(self) -> bool:
        return self._choice.reduces_once

    def offer(self, step: int, allowed: Collection[str]) -> SpeedupOffer:
        """`allowed` has those that this rank's step is fit for."""
        self._step = step
        layers = self._layers
        own = self._own_obstacles()
        if self.candidates:
            figures = (
                *(name in allowed for name in NAMES),
                bool(own),
                layers.measured_layers,
                *layers.memory,
            )
            rows = self._ranks.gather_array(figures)
            has_obstacles, measured_layers, *memory = rows[len(NAMES) :]
            for found in self._ranks.gather_objects(own) if has_obstacles.any() else ():
                self.obstacles = found | self.obstacles
            names = self.candidates & {name for name, row in zip(NAMES, rows, strict=False) if row.all()}
            *_, lengths = memory
            # The rank that has measured the most kinds of layers, and then the longest micro-batch.
            rank = max(range(self._ranks.size), key=lambda rank: (measured_layers[rank], lengths[rank]))
            self._offer = SpeedupOffer(
                frozenset() if self._pause.is_on(step) else names,
                is_timed=self._asked is None,
                layers=layers.count,
                own_plain_layers=layers.own_plain_layers,
                measured_layers=int(measured_layers[rank]),
                layer_memory=LayerMemory(*(float(row[rank]) for row in memory)),
                head_bytes=self._calls.loss.head_bytes,
                chunk_bytes=self._calls.loss.chunk_bytes,
                gradient_bytes=self._gradient_bytes,
                weight_bytes=self._weight_bytes,
                has_fused_head=self._calls.has_fused_head,
                has_prefetch_trace=self._guard.zero_stage == 3,
            )
        else:
            self._offer = SpeedupOffer(layers=layers.count, own_plain_layers=layers.own_plain_layers)
        return self._offer

    def choose(self, choice: Speedups, most_tokens: int) -> bool:
        """Prove what the model has not yet shown. False if that fails, so that there is a new offer."""
        if choice.chunks_loss and not self._is_loss_proven:
            self._is_loss_proven = self._passes(CHUNKED_LOSS, self._calls.probe_loss)
            if not self._is_loss_proven:
                return False
        if choice.packs and most_tokens > self._proven_pack_tokens:
            tokens = most_tokens * 3 // 2  # So that slightly larger packs need no further probe.
            if not self._passes(PACKING, partial(self._calls.probe_packing, tokens)):
                return False
            self._proven_pack_tokens = tokens
        if choice.gathered_quarters != self._choice.gathered_quarters:
            fewer_collectives.forget_prefetch_trace(self._engine.optimizer.parameter_offload)
        self._choice = choice
        self._guard.select_path(" ".join(map(str, choice)))
        return True

    def rule_out_all(self, cause: str) -> None:
        self.obstacles = dict.fromkeys(NAMES, cause) | self.obstacles

    def turn_off(self) -> None:
        """For good, as no further step will be offered any."""
        self.choose(self._offer.own, 0)
        self._asked = frozenset()
        self._offer = replace(self._offer, names=frozenset())

    def install(self, undo: ExitStack) -> None:
        """For a step's passes. Unwinding `undo` may reduce the gradients, or raise `Unproven`."""
        choice = self._choice
        if self.is_on:
            undo.enter_context(errors_as_findings())
        if choice.gathered_quarters:
            room_bytes = choice.gathered_quarters / QUARTERS * self._weight_bytes
            undo.enter_context(fewer_collectives.keeping_gathered(self._engine, room_bytes))
        if choice.reduces_once:
            undo.enter_context(fewer_collectives.reducing_once(self._engine))
        if CHECKPOINTING in self.candidates:
            undo.enter_context(self._layers.watching_settings(choice.plain_layers))
        if self.candidates & _OF_MODEL_CALLS:
            self._calls.install(undo, choice)
        if choice.chunks_loss:
            undo.push(lambda error_type, *_: None if error_type else AbsentLogits.check_none_is_kept())

    @contextmanager
    def micro_batch(self, number: int) -> Iterator[None]:
        """For its forward and backward."""
        if self._choice.packs:
            self._calls.pack_tokens = self.loads[number].tokens
        with ExitStack() as undo:
            if CHECKPOINTING in self._offer.names:
                self._layers.install(undo, self._choice.plain_layers, self.loads[number])
            yield

    def takes_the_blame(self, finding: Unproven, suspects: Any = (FailedPass, OtherPath)) -> bool:
        """True if a speed-up may have caused the finding. The step's next attempt then runs without it."""
        if isinstance(finding, Unfit):
            self._rule_out(finding.speedup, str(finding))
            return True
        is_suspect = self.is_on and isinstance(finding, suspects)
        if is_suspect:
            self._pause.start(self._step)
        return is_suspect

    def _own_obstacles(self) -> dict[str, str]:
        """They are looked for in each step, as a callback may add a hook at any time."""
        if self._guard.has_read_released_weights:
            return dict.fromkeys(self.candidates, READS_RELEASED_WEIGHTS)
        found = self._calls.obstacles() if self.candidates & _OF_MODEL_CALLS else {}
        if CHECKPOINTING in self.candidates:
            found[CHECKPOINTING] = self._layers.obstacle()
        if ZERO in self.candidates and has_users_gradient_hooks(self._guard.module):
            found[ZERO] = "a hook of your own reads the gradients after each micro-batch"
        return {name: cause for name, cause in found.items() if cause and name in self.candidates}

    def _passes(self, name: str, probe: Callable[[], None]) -> bool:
        # A forward pass may change buffers and attributes, as a rope that is scaled by length does.
        snapshot = Snapshot(self._guard.module, self._ranks.device)
        snapshot.take()
        attributes = UserState(self._guard.module)
        try:
            self._guard.probe([probe])
        except DroppedStep as dropped:
            is_named = isinstance(dropped.unproven, Unfit)
            self._rule_out(
                name, str(dropped.unproven) if is_named else "a short test of it fails on this model"
            )
            return False
        finally:
            snapshot.restore()
            attributes.restore()
        return True

    def _rule_out(self, name: str, cause: str) -> None:
        self.obstacles.setdefault(name, cause)
        if name == CHUNKED_LOSS:
            self.obstacles.setdefault(PACKING, cause)
