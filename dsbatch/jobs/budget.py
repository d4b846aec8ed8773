"""A rank's memory budget: a size, a fraction of the device's memory, or a schedule of those."""

import math
import re
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from dsbatch.errors import SettingError
from dsbatch.units import parse_bytes

_FORMS = (
    'Give a size ("1.5GiB", "900MB", bytes), a percentage ("90%") '
    'or a schedule ([[0, "2GiB"], [40, "1GiB"]]).'
)


class BudgetError(SettingError):
    """A memory budget that cannot be understood."""


class _Amount(NamedTuple):
    size_bytes: int = 0
    fraction: float = 0.0


@dataclass(frozen=True)
class Budget:
    _schedule: tuple[tuple[int, _Amount], ...]
    is_implied: bool = False
    """True if the user asked for no budget, so that exceeding this one must not end the job."""

    @classmethod
    def parse(cls, value: Any) -> "Budget":
        entries = value if isinstance(value, list | tuple) else [(0, value)]
        if not entries or not all(_is_entry(entry) for entry in entries):
            raise BudgetError(f"The memory budget {value!r} is not a list of [step, size] pairs. {_FORMS}")
        if any(earlier[0] >= later[0] for earlier, later in pairwise(entries)):
            raise BudgetError("The steps of the memory budget must increase. List each once, in order.")
        return cls(tuple((step, _amount(amount)) for step, amount in entries))

    def at(self, step: int, device_bytes: int) -> int:
        """The budget in bytes at `step`, for a rank that has `device_bytes` of the device's memory."""
        size_bytes, fraction = self.amount_at(step)
        return size_bytes + int(fraction * device_bytes)

    def amount_at(self, step: int) -> _Amount:
        """A size in bytes and a fraction of the device, of which one is 0."""
        return next((amount for start, amount in reversed(self._schedule) if start <= step), _Amount(0, 1.0))

    def __str__(self) -> str:
        return ", ".join(
            f"{f'{size} bytes' if size else f'{100 * fraction:g}%'}{f' from step {start}' * bool(start)}"
            for start, (size, fraction) in self._schedule
        )


def _is_entry(entry: Any) -> bool:
    return isinstance(entry, list | tuple) and len(entry) == 2 and type(entry[0]) is int and entry[0] >= 0


def _amount(value: Any) -> _Amount:
    size = None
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
