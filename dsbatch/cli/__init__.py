"""The `dsbatch` command. A file per subcommand, which parses, calls and prints."""

import json
import signal
import sys
from importlib.metadata import version as installed_version
from typing import Annotated, NoReturn

import typer

from dsbatch.batch import SizeError
from dsbatch.cli import check, generate, report, schema, sweep, templates, train
from dsbatch.errors import DsbatchError
from dsbatch.terminal import say

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (
    generate.generate,
    check.check,
    train.train,
    sweep.sweep,
    report.report,
    templates.templates,
    schema.schema,
):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"dsbatch {installed_version('dsbatch')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Pick, check and adjust the batch sizes of DeepSpeed jobs."""


def main() -> None:
    # As an exception, so that whatever was launched is ended on the way out.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app(prog_name="dsbatch")
    except DsbatchError as error:
        _fail(error)


def _fail(error: DsbatchError) -> NoReturn:
    say(str(error), "red", stderr=True)
    if "--json" in sys.argv:
        nearest = [sizes.as_dict() for sizes in error.nearest] if isinstance(error, SizeError) else []
        print(json.dumps({"ok": False, "error": str(error), "nearest": nearest}, indent=2))
    sys.exit(error.exit_code)
