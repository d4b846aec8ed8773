"""An error, warning or note about one key of a file."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain
from typing import Literal

from dsbatch.batch import Sizes
from dsbatch.job_files.shell.text import Mark
from dsbatch.job_files.syntax.document import KeyPath

_MAX_FINDINGS = 200
Level = Literal["error", "warning", "note"]
GPUS = "gpus"
"""The key of the world size, which is kept with a job's settings although it is not one."""
Setting = int | str | bool
"""The value of a key or a flag. True adds a flag that takes no value, and False removes a key or a flag."""
Offer = tuple[tuple[str, Setting], ...]
"""Changes that together fix an error. A key of a config is given as a dotted path."""


@dataclass(frozen=True)
class Finding:
    level: Level
    path: KeyPath
    """The key that the finding is about; empty for the whole file."""
    cause: str
    fix: str
    nearest: tuple[Sizes, ...] = ()
    offers: tuple[Offer, ...] = ()
    """The alternatives that `fix` names."""

    @property
    def message(self) -> str:
        return f"{self.cause} {self.fix}".strip()


Placed = tuple[Finding, Mark]
"""A finding with its file and line."""


def error(key: str, cause: str, *offers: Iterable[Offer], fix: str = "") -> Finding:
    """An error about a dotted key or a flag. Without `fix`, that is worded from the offers that work."""
    return Finding("error", tuple(key.split(".")), cause, fix, offers=tuple(dict.fromkeys(chain(*offers))))


def within(section: str, finding: Finding) -> Finding:
    """A finding about a linked file, with its keys as the job's options have them."""
    offers = tuple(
        tuple((key if key == GPUS else f"{section}.{key}", value) for key, value in offer)
        for offer in finding.offers
    )
    return replace(finding, path=(section, *finding.path), offers=offers)


def located(finding: Finding, mark: Mark) -> str:
    return f"{mark.file}:{mark.line}: {finding.message}"


def in_order(findings: Iterable[Placed]) -> list[Placed]:
    """Each finding once, by file and line. Of a very long list, only the most serious are kept."""
    kept = list({(finding, *mark[:2]): (finding, mark) for finding, mark in findings}.values())
    if len(kept) > _MAX_FINDINGS:
        ranked = sorted(kept, key=lambda pair: ("error", "warning", "note").index(pair[0].level))
        cause = f"Only the {_MAX_FINDINGS} most serious of {len(kept):,} findings are shown."
        note = Finding("note", (), cause, "Fix these, and check the file again.")
        kept = [*ranked[:_MAX_FINDINGS], (note, ranked[_MAX_FINDINGS][1])]
    return sorted(kept, key=lambda pair: pair[1][:2])
