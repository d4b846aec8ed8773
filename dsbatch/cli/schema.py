"""`dsbatch schema`."""

from dsbatch.job_files.deepspeed.schema import SCHEMA_FILE


def schema() -> None:
    """Print the JSON Schema of a config, for completion and validation in editors."""
    print(SCHEMA_FILE.read_text(encoding="utf-8"), end="")
