"""The names of the files in an output directory."""

import os
import re
from pathlib import Path

STEPS_FILE = "steps.jsonl"
SUMMARY_FILE = "summary.json"
CANDIDATES_FILE = "candidates.json"
PROFILE_FILE = "profile.json"
RECORDS = (STEPS_FILE, SUMMARY_FILE, CANDIDATES_FILE, PROFILE_FILE)
"""The files that start with a format number."""
MODEL_FILE = "model.pt"
BEST_FILE = "best.json"
BEST_CONFIG_FILE = "best-deepspeed.json"
LEDGER_FILE = ".dsbatch"
TRAINER_FOLDER = "dsbatch"
"""Where a Trainer's records are, in its own `output_dir`."""
TRIAL_FOLDER = re.compile(r"(?:trial|again)-([0-9]+)")


def best_name(source: str) -> str:
    """The name under which the best version of the user's file `source` is written."""
    return f"best{Path(source).suffix or '.sh'}"


def records_folder(path: Path) -> Path:
    """The folder that a user means by a record file, a folder of records, or a Trainer's `output_dir`."""
    if path.name in RECORDS:
        return path.parent
    has_own = any(os.path.lexists(path / name) for name in RECORDS)
    return (
        path / TRAINER_FOLDER if not has_own and os.path.lexists(path / TRAINER_FOLDER / STEPS_FILE) else path
    )
