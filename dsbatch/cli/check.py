"""`dsbatch check`."""

from typing import Annotated, Any

from typer import Argument, Exit

from dsbatch.cli.options import AsJson, Cp, Gpus, Pp, Tp, print_json
from dsbatch.errors import UnreadableError
from dsbatch.jobs import checking
from dsbatch.jobs.reading import read_document
from dsbatch.jobs.sizes import Layout
from dsbatch.terminal import say

_STYLES = {"error": "red", "warning": "yellow", "note": "dim"}


def check(
    files: Annotated[list[str], Argument(metavar="FILE...", help="DeepSpeed configs or dsbatch jobs.")],
    gpus: Gpus,
    pp: Pp = None,
    tp: Tp = None,
    cp: Cp = None,
    as_json: AsJson = False,
) -> None:
    """Say whether DeepSpeed will accept each file, why not, and the nearest sizes that work."""
    results = [_result(name, Layout(gpus, pp, tp, cp), quiet=as_json) for name in files]
    if as_json:
        print_json({"ok": all(result["ok"] for result in results), "files": results})
    if any("error" in result for result in results):
        raise Exit(UnreadableError.exit_code)
    raise Exit(0 if all(result["ok"] for result in results) else 1)


def _result(name: str, layout: Layout, *, quiet: bool) -> dict[str, Any]:
    try:
        document = read_document(name)
    except UnreadableError as error:
        say(str(error), "red", stderr=True)
        return {"file": name, "ok": False, "error": str(error), "sizes": None, "findings": []}
    verdict = checking.check(document, layout)
    findings = []
    for finding in verdict.findings:
        line = finding.line or document.line(finding.path)
        if not quiet:
            say(f"{name}:{line}: {finding.level}: {finding.message}", _STYLES[finding.level])
        findings.append(
            {
                "level": finding.level,
                "line": line,
                "key": ".".join(finding.path),
                "message": finding.cause,
                "fix": finding.fix,
                "nearest": [sizes.as_dict() for sizes in finding.nearest],
            }
        )
    if not quiet and not verdict.errors:
        say(f"{name}: ok, {verdict.sizes}", "green")
    sizes = verdict.sizes.as_dict() if verdict.sizes else None
    return {"file": name, "ok": not verdict.errors, "sizes": sizes, "findings": findings}
