"""Fixes for a DeepSpeed config. A rule proposes them, and only those that pass a second check are named."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from dsbatch.batch import MAX_SIZE, Sizes
from dsbatch.job_files.findings import GPUS, Finding, Offer, Setting
from dsbatch.job_files.layout import Layout
from dsbatch.job_files.sizes import size_keys
from dsbatch.job_files.syntax.document import REMOVED, KeyPath, dotted, lookup, set_value
from dsbatch.units import counted

Judge = Callable[[Offer], list[Finding]]
"""The findings of a job after an offer is applied to it. Their own offers are still only proposals."""

_MOST_PROPOSED = 32
_MOST_NAMED = 2
_MOST_FOLLOWED = 3
_MOST_FOLLOW_UPS = 2
_OTHERS_FIRST = "Fix the file's other errors, and check it again."
_SEVERAL_CHANGES = "Several settings must change together: change this one, and check the file again."


def setting(key: str | KeyPath, *values: Setting) -> tuple[Offer, ...]:
    """One offer for each value of a key or a flag."""
    name = key if isinstance(key, str) else dotted(key)
    return tuple(((name, value),) for value in values)


def deleting(path: KeyPath) -> tuple[Offer, ...]:
    return setting(path, False)


def nearest_first(numbers: Iterable[int], own: int) -> list[int]:
    return sorted(set(numbers) - {own}, key=lambda number: (abs(number - own), number))[:_MOST_PROPOSED]


def gpu_counts(gpus: int, multiple_of: int) -> tuple[Offer, ...]:
    """The world sizes near `gpus` that are multiples of a number."""
    middle = gpus // multiple_of
    counts = (n * multiple_of for n in range(middle - _MOST_PROPOSED, middle + _MOST_PROPOSED))
    return setting(GPUS, *nearest_first((n for n in counts if 0 < n <= MAX_SIZE), gpus))


def resizing(config: dict[str, Any], sizes: Sizes) -> Offer:
    """The offer that gives a config these sizes. "auto" stays."""
    return tuple((key, size) for key, size in size_keys(sizes).items() if config.get(key) != "auto")


def applied(config: dict[str, Any], layout: Layout, offer: Offer) -> tuple[dict[str, Any], Layout]:
    """Copies of the config and the layout with the offer's changes. The Trainer's flags are left out."""
    config = dict(config)
    for key, value in offer:
        if key == "dsbatch.stages" and layout.pp == lookup(config, "dsbatch", "stages"):
            layout = replace(layout, pp=None)  # A dsbatch job's layout is read from this key.
        if key == GPUS:
            layout = replace(layout, gpus=int(value))
        elif not key.startswith("--"):
            set_value(config, key.split("."), REMOVED if value is False else value)
    return config, layout


def with_working_offers(finding: Finding, judge: Judge) -> Finding:
    """The finding with only the offers that remove it and cause no other error.

    The rule's own wording of the fix is kept if it has one and all of its offers work.
    """
    if not finding.offers:
        return finding
    others = {_identity(each) for each in judge(())} - {_identity(finding)}

    def remaining(offer: Offer) -> list[Finding]:
        return [
            each
            for each in judge(offer)
            if _identity(each) not in others
            and (each.level == "error" or (each.level, each.path) == (finding.level, finding.path))
        ]

    working: list[Offer] = []
    for offer in finding.offers:
        alike = sum(dict(each).keys() == dict(offer).keys() for each in working)
        if (finding.fix or alike < _MOST_NAMED) and not remaining(offer):
            working.append(offer)
    if finding.fix and tuple(working) == finding.offers:
        return finding
    if not working:
        followed = (_followed_up(each, remaining, _MOST_FOLLOW_UPS) for each in _varied(finding.offers))
        working = list(islice((offer for offers in followed for offer in islice(offers, 1)), 1))
    nearest = tuple(sizes for sizes in finding.nearest if any(_gives(offer, sizes) for offer in working))
    has_other_errors = any(level == "error" for level, _, _ in others)
    fix = described(working) or (_OTHERS_FIRST if has_other_errors else _SEVERAL_CHANGES)
    return replace(finding, fix=fix, nearest=nearest, offers=tuple(working))


def _followed_up(offer: Offer, remaining: Callable[[Offer], list[Finding]], depth: int) -> Iterator[Offer]:
    """The offer together with fixes for the errors that it causes, such as new batch sizes for fewer GPUs."""
    if not (caused := remaining(offer)):
        yield offer
    elif depth:
        for follow_up in _varied(caused[0].offers):
            if not dict(follow_up).keys() & dict(offer).keys():
                yield from _followed_up(offer + follow_up, remaining, depth - 1)


def _varied(offers: Iterable[Offer]) -> Iterator[Offer]:
    """The first few offers for each set of keys, so that many values of one key do not crowd out the rest."""
    seen = Counter[frozenset[str]]()
    for offer in offers:
        seen[keys := frozenset(dict(offer))] += 1
        if seen[keys] <= _MOST_FOLLOWED:
            yield offer


def _identity(finding: Finding) -> tuple[str, KeyPath, str]:
    return finding.level, finding.path, finding.cause


def _gives(offer: Offer, sizes: Sizes) -> bool:
    return set(offer) <= set(size_keys(sizes).items())


def _config_phrase(key: str, values: list[Setting]) -> str:
    if values[0] is False:
        return f"delete {key}"
    shown = " or ".join(map(json.dumps, values))
    return f"pass {key} {shown}" if key.startswith("--") else f"set {key} to {shown}"


def described(
    offers: Iterable[Offer], phrase_of: Callable[[str, list[Setting]], str] = _config_phrase
) -> str:
    """The offers as a sentence. `phrase_of` words the change of one key to any of some values.

    >>> described([*setting(("pipeline", "stages"), 2, 4), (("gpus", 6), ("data_parallel_size", False))])
    'Set pipeline.stages to 2 or 4, or use 6 GPUs and delete data_parallel_size.'
    """

    def phrase(key: str, values: list[Setting]) -> str:
        if key != GPUS:
            return phrase_of(key, values)
        *smaller, largest = sorted(map(int, values))
        return f"use {' or '.join([*map(str, smaller), counted(largest, 'GPU')])}"

    # Offers that differ only in the value of their first key share a phrase.
    groups: dict[tuple[str, bool | None, Offer], list[Setting]] = {}
    for (key, value), *rest in offers:
        switch = value if isinstance(value, bool) else None
        groups.setdefault((key, switch, tuple(rest)), []).append(value)
    text = ", or ".join(
        " and ".join([phrase(key, values), *(phrase(other, [value]) for other, value in rest)])
        for (key, _, rest), values in groups.items()
    )
    return text and f"{text[0].upper()}{text[1:]}."
