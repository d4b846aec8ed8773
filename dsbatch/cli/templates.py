"""`dsbatch templates`."""

from typing import Any

from dsbatch.cli.options import AsJson, print_json
from dsbatch.job_files.deepspeed.rules import zero_stage
from dsbatch.job_files.syntax import reading
from dsbatch.job_files.syntax.document import lookup
from dsbatch.reports.tables import table
from dsbatch.terminal import console, say


def templates(as_json: AsJson = False) -> None:
    """List the shipped jobs, for `generate --template` and `--config`."""
    listed = [_facts(name) for name in reading.templates()]
    if as_json:
        print_json(listed)
        return
    rows = table(
        "name",
        "model",
        "dataset",
        "stages",
        "ZeRO",
        "offload",
        text_columns=("name", "model", "dataset", "offload"),
    )
    for facts in listed:
        rows.add_row(
            *(", ".join(value) if isinstance(value, list) else str(value) for value in facts.values())
        )
    console().print(rows)
    say(f"\nMegatron launch scripts: {', '.join(reading.script_templates())}")
    say("To start from one: dsbatch generate --template NAME --gpus N -o job.json", "dim")


def _facts(name: str) -> dict[str, Any]:
    config = reading.read_template(name).data
    job = config["dsbatch"]
    return {
        "name": name,
        "model": job["model"],
        "dataset": job["dataset"],
        "stages": job.get("stages", 1),
        "zero_stage": zero_stage(config),
        "offload": [
            what for what in ("optimizer", "param") if lookup(config, "zero_optimization", f"offload_{what}")
        ],
    }
