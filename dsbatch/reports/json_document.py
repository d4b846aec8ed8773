"""`report --json`, written piece by piece, because a run's steps may not fit in memory."""

import json
from collections.abc import Iterator, Sequence

from dsbatch.reports.directories import Report


def json_pieces(reports: Sequence[Report]) -> Iterator[str]:
    """One document for one report, and a list of them for several. Each step is on a line of its own."""
    yield "[" * (len(reports) > 1)
    for number, report in enumerate(reports):
        yield ",\n" * (number > 0)
        document = report.as_dict()
        if (steps := document.pop("steps", None)) is None:
            yield json.dumps(document, indent=2)
            continue
        yield json.dumps(document, indent=2).removesuffix("\n}") + ',\n  "steps": ['
        yield from (f"{',' * (index > 0)}\n    {json.dumps(step)}" for index, step in enumerate(steps))
        yield "\n  ]\n}"
    yield "]" * (len(reports) > 1) + "\n"
