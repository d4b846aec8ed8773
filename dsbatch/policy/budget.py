"""A memory budget: a size, a fraction of the device's memory or a schedule of those, or one for each rank."""

import math
import re
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

from dsbatch.errors import SettingError
from dsbatch.units import MIB, counted, parse_bytes

_FORMS = (
    'Give a size ("1.5GiB", "900MB", bytes), a percentage ("90%"), '
    'a schedule ([[0, "2GiB"], [40, "1GiB"]]), or a list with one of those for each rank.'
)


class BudgetError(SettingError):
    """A memory budget that cannot be understood."""


class _Amount(NamedTuple):
    size_bytes: int = 0
    fraction: float = 0.0


_Schedule = tuple[tuple[int, _Amount], ...]


@dataclass(frozen=True)
class Budget:
    _schedules: tuple[_Schedule, ...]
    """One for all ranks, or one for each."""
    is_implied: bool = False
    """True if the user asked for no budget, so that exceeding this one must not end the job."""

    @classmethod
    def parse(cls, value: Any) -> "Budget":
        return cls(tuple(map(_schedule, value if _is_by_rank(value) else [value])))

    @classmethod
    def parse_or_imply(cls, value: Any) -> "Budget":
        """The user's budget, or an implied one if `value` is None."""
        return replace(cls.parse("90%"), is_implied=True) if value is None else cls.parse(value)

    def check_world_size(self, world_size: int) -> None:
        if len(self._schedules) not in (1, world_size):
            raise BudgetError(
                f"The memory budget has {len(self._schedules)} entries for {counted(world_size, 'rank')}. "
                "Give one budget for all ranks, or one for each."
            )

    def at(self, step: int, device_bytes: int, rank: int = 0) -> int:
        """The budget in bytes at `step`, for a rank that has `device_bytes` of the device's memory."""
        size_bytes, fraction = _amount_at(self._schedules[rank % len(self._schedules)], step)
        return size_bytes + int(fraction * device_bytes)

    def amounts_at(self, step: int) -> list[_Amount]:
        """For all ranks or for each: a size in bytes and a fraction of the device, of which one is 0."""
        return [_amount_at(schedule, step) for schedule in self._schedules]

    def __str__(self) -> str:
        return "; ".join(
            ", ".join(
                f"{f'{size} bytes' if size else f'{100 * fraction:g}%'}{f' from step {start}' * bool(start)}"
                for start, (size, fraction) in schedule
            )
            for schedule in self._schedules
        )


def _amount_at(schedule: _Schedule, step: int) -> _Amount:
    return next((amount for start, amount in reversed(schedule) if start <= step), _Amount(0, 1.0))


def _is_by_rank(value: Any) -> bool:
    """A list that starts with a pair is a schedule. One that starts with a small number is a stray pair."""
    if not isinstance(value, list | tuple) or not value:
        return False
    if isinstance(first := value[0], list | tuple):
        return bool(first) and isinstance(first[0], list | tuple)
    return isinstance(first, str) or (isinstance(first, int | float) and first >= MIB)


def _schedule(value: Any) -> _Schedule:
    entries = value if isinstance(value, list | tuple) else [(0, value)]
    if not entries or not all(_is_entry(entry) for entry in entries):
        raise BudgetError(f"The memory budget {value!r} is not a list of [step, size] pairs. {_FORMS}")
    if any(earlier[0] >= later[0] for earlier, later in pairwise(entries)):
        raise BudgetError("The steps of the memory budget must increase. List each once, in order.")
    return tuple((step, _amount(amount)) for step, amount in entries)


def _is_entry(entry: Any) -> bool:
    return isinstance(entry, list | tuple) and len(entry) == 2 and type(entry[0]) is int and entry[0] >= 0


def _amount(value: Any) -> _Amount:
    size = None
    if (bare := re.fullmatch(r"\s*(\d{1,7}(\.\d+)?)\s*", str(value))) and 0 < float(bare[1]) < MIB:
        raise BudgetError(f"The memory budget {bare[1]} has no unit. {_with_unit(float(bare[1]))}")
    if isinstance(value, str):
        if fraction := re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*%\s*", value):
            if not 0 < float(fraction[1]) <= 100:
                raise BudgetError(
                    f"The memory budget {value!r} is out of range. Give a percentage up to 100%."
                )
            return _Amount(fraction=float(fraction[1]) / 100)
        size = parse_bytes(value)
    elif type(value) is int or (type(value) is float and math.isfinite(value) and value == int(value)):
        size = int(value)
    if size is None or size < 1:
        raise BudgetError(f"The memory budget {value!r} is not an amount of memory. {_FORMS}")
    return _Amount(size_bytes=size)


def _with_unit(number: float) -> str:
    percent = 100 * number if number <= 1 else number
    if percent <= 100:
        return f'Write "{number:g}GiB" for a size, or "{percent:g}%" for a fraction of the device\'s memory.'
    return f'Write "{number:.10g}MiB" or "{number:.10g}GiB".'
