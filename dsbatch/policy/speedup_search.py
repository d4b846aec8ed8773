"""The pure choice of a step's speed-ups: those that measure faster, with as much memory as fits.

The chunked loss and packing save memory, and so are settled before the samples are grouped. What the grouping
then leaves of the budget goes first to ZeRO, and then to layers that are not recomputed. A trial of two token
budgets thus compares each with the checkpointing that it needs.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from dsbatch.policy.ban import NO_BAN, Ban
from dsbatch.policy.paired_trial import PairedTrial
from dsbatch.policy.speedups import (
    CHECKPOINTING,
    NAMES,
    NO_SPEEDUPS,
    QUARTERS,
    ZERO,
    SpeedupOffer,
    Speedups,
)

_LAYER_STEPS = 8
"""The plain layers are chosen in eighths of the model."""
_HELD_STEPS = 50
"""For how long ZeRO 3 keeps a count of checkpointed layers that memory has forced on it."""
_FIRST_PAUSE_STEPS, _LONGEST_PAUSE_STEPS = 400, 6400


@dataclass(frozen=True, eq=False)
class SpeedupSearch:
    offer: SpeedupOffer = NO_SPEEDUPS
    choice: Speedups = Speedups()  # noqa: RUF009
    gains: Mapping[str, float] = field(default_factory=dict)
    """The measured speed with each speed-up, as a multiple of that without it."""
    on_trial: str | None = None
    """The speed-up that the coming step times."""
    _slower: frozenset[str] = frozenset()
    _untried: tuple[str, ...] = NAMES
    _trial: PairedTrial = PairedTrial()  # noqa: RUF009
    _next_round_step: float = math.inf
    _pause_steps: int = _FIRST_PAUSE_STEPS
    _ban: Ban = NO_BAN
    """On plain layers. While it lasts, ZeRO gets no extra memory either."""
    _rescued_step: int | None = None
    _last: Speedups | None = None
    """The choice of the last step."""
    _has_had_a_plain_layer: bool = False
    _aim: object = None
    _last_aim: object = None
    _held_until_step: int = 0

    def offered(self, step: int, offer: SpeedupOffer, *, may_time: bool) -> "SpeedupSearch":
        """The first call for each attempt at a step. `may_time` is false during another trial."""
        untried = NAMES if not self._untried and step >= self._next_round_step else self._untried
        on_trial = next((name for name in untried if name in offer.names), None)
        if not (may_time and offer.is_timed):
            on_trial = None
        trial = self._trial if on_trial in (None, self.on_trial) else PairedTrial()
        return replace(self, offer=offer, on_trial=on_trial, _untried=untried, _trial=trial)

    @property
    def wanted(self) -> frozenset[str]:
        """The speed-ups that are on for their speed. In a trial, the rival has the speed-up on."""
        names = self.offer.names - self._slower
        if not self.on_trial:
            return names
        return names | {self.on_trial} if self._trial.is_rivals_turn else names - {self.on_trial}

    def starting_point(self, step: int, *, is_measured: bool) -> Speedups:
        """The setting to group the samples for."""
        if step == self._rescued_step:
            return self.leanest
        return self.offer.leanest(self.wanted) if is_measured else self.offer.own

    def wants_a_plain_layer(self, step: int) -> bool:
        """True if a step should make room for one, as only a plain layer can be measured."""
        is_free = step >= self._ban.until_step and not self._has_had_a_plain_layer
        return is_free and CHECKPOINTING in self.wanted and not self.offer.measured_layers

    @property
    def leanest(self) -> Speedups:
        return self.offer.leanest(NAMES)

    @property
    def can_save_memory(self) -> bool:
        return self.choice != self.leanest

    def spending(
        self, step: int, start: Speedups, fits: Callable[[Speedups], bool], token_budget: int, passes: int
    ) -> "SpeedupSearch":
        """Choose the fastest setting that `fits`, for a step of that many micro-batches on each rank."""
        aim = token_budget, self.wanted
        choice = start
        if step != self._rescued_step:
            choice = next(filter(fits, self._with_zero(step, choice, passes)), choice)
            choice = next(filter(fits, self._with_plain_layers(step, choice, aim)), choice)
        return replace(self, choice=choice, _aim=aim)

    @property
    def is_warm(self) -> bool:
        """False if ZeRO 3 must record its trace of the modules again, so that the step's time is unusual."""
        if not self.offer.has_prefetch_trace or not (last := self._last):
            return True
        return (self.choice.plain_layers, self.choice.gathered_quarters) == (
            last.plain_layers,
            last.gathered_quarters,
        )

    def observe(self, step: int, seconds_per_token: float | None) -> "SpeedupSearch":
        """Learn from a step. It has no `seconds_per_token` if its time is unusual."""
        state = replace(self, _last=self.choice, _last_aim=self._aim)
        if self.choice.plain_layers:
            state = replace(state, _has_had_a_plain_layer=True)
        if self._last and self._aim == self._last_aim and self.choice.plain_layers < self._last.plain_layers:
            state = replace(state, _held_until_step=step + _HELD_STEPS)
        if not (name := self.on_trial) or seconds_per_token is None:
            return state
        if (name in self.offer.names_in(self.choice)) != self._trial.is_rivals_turn:
            return state._after_trial(step, name)  # It has no room, or the step does not fit without it.
        trial = self._trial.after_step(math.log(seconds_per_token))
        if trial.has_rival_won is None:
            return replace(state, _trial=trial)
        slower = self._slower - {name} if trial.has_rival_won else self._slower | {name}
        state = replace(state, gains={**self.gains, name: round(trial.rivals_speed, 3)}, _slower=slower)
        return state._after_trial(step, name)

    def on_oom(self, step: int, *, has_fewer_tokens: bool) -> "SpeedupSearch":
        """Spend less memory for a while. Unless it `has_fewer_tokens`, the replay spends the least."""
        plain_layers = self.choice.plain_layers
        own = self.offer.own_plain_layers
        if not has_fewer_tokens:
            return replace(self, _ban=self._ban.after_oom(step, plain_layers // 2), _rescued_step=step)
        if plain_layers > own or ZERO in self.offer.names_in(self.choice):
            return replace(self, _ban=self._ban.after_oom(step, max(own, plain_layers // 2)))
        return self

    def searching_again(self) -> "SpeedupSearch":
        """For when much more or much less memory is available."""
        return replace(self, _ban=NO_BAN, _held_until_step=0)

    def _with_zero(self, step: int, start: Speedups, passes: int) -> Iterator[Speedups]:
        if ZERO not in self.wanted or step < self._ban.until_step:
            return
        can_reduce_once = passes > 1 and self.offer.gradient_bytes > 0
        for quarters in range(QUARTERS if self.offer.weight_bytes else 0, -1, -1):
            if can_reduce_once:
                yield start._replace(reduces_once=True, gathered_quarters=quarters)
            yield start._replace(gathered_quarters=quarters)

    def _with_plain_layers(self, step: int, start: Speedups, aim: object) -> Iterator[Speedups]:
        offer = self.offer
        if CHECKPOINTING not in offer.names:
            return
        most = min(offer.layers, max(offer.own_plain_layers, offer.measured_layers + 1))
        if CHECKPOINTING not in self.wanted:
            most = offer.own_plain_layers
        if step < self._ban.until_step:
            most = min(most, int(self._ban.limit))
        is_held = offer.has_prefetch_trace and step < self._held_until_step and aim == self._last_aim
        if self._last and is_held:
            most = min(most, self._last.plain_layers)
        counts = {offer.layers * part // _LAYER_STEPS for part in range(_LAYER_STEPS)}
        for count in sorted(counts | {most, offer.own_plain_layers}, reverse=True):
            if count <= most:
                yield start._replace(plain_layers=count)

    def _after_trial(self, step: int, name: str) -> "SpeedupSearch":
        untried = tuple(other for other in self._untried if other != name and other in self.offer.names)
        state = replace(self, _untried=untried, _trial=PairedTrial())
        if untried:
            return state
        pause = self._pause_steps
        return replace(
            state, _next_round_step=step + pause, _pause_steps=min(2 * pause, _LONGEST_PAUSE_STEPS)
        )
