"""Parsing and formatting amounts of memory, such as `1.5GiB`."""

import re

MIB = 2**20
GIB = 2**30

_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}


def parse_bytes(text: str) -> int | None:
    """The bytes in a size such as `1.5GiB` or `900 MB`, or None if it is not one.

    A number without a unit is in bytes. Below 1 MiB it is refused, as its unit is surely missing.
    """
    match = re.fullmatch(r"\s*(\d{1,18}(?:\.\d+)?)\s*([a-z]*)\s*", text.lower(), re.ASCII)
    if not match or match[2] not in _UNITS:
        return None
    size = int(float(match[1]) * _UNITS[match[2]])
    return size if match[2] or size >= MIB else None


def format_bytes(amount: float) -> str:
    """Format an amount in whole MiB up to 10 GiB, as budgets and peaks often differ by only a few MiB."""
    if amount >= 10 * GIB:
        return f"{amount / GIB:.1f} GiB"
    if amount >= MIB:
        return f"{amount / MIB:.0f} MiB"
    return f"{amount:.0f} bytes"


def counted(number: int, noun: str) -> str:
    """A number with its noun in the singular or plural: `1 rank`, `2 ranks`."""
    plural = "es" if noun.endswith("ch") else "s"
    return f"{number} {noun}{'' if number == 1 else plural}"
