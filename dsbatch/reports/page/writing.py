"""Assembling the report's HTML, CSS, scripts and data into one file."""

import base64
import hashlib
import json
from collections.abc import Sequence
from importlib.resources import files
from string import Template

from dsbatch.reports.directories import Report
from dsbatch.reports.page.content import content_of


def page_of(reports: Sequence[Report]) -> str:
    """The HTML of the report.

    Users' text is embedded as JSON and inserted only as text. The Content-Security-Policy blocks every other
    script and resource.
    """
    frame, style, *scripts = (
        (files(__package__) / name).read_text(encoding="utf-8")
        for name in ("page.html", "page.css", "charts.js", "page.js")
    )
    script = "\n".join(scripts)
    return Template(frame).substitute(
        style=style,
        script=script,
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        content=json.dumps(content_of(reports), separators=(",", ":")).replace("<", "\\u003c"),
    )
