"""The names of the files in an output directory."""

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
LEDGER_FILE = ".dsbatch"
TRIAL_FOLDER = re.compile(r"(?:trial|again)-([0-9]+)")


def best_name(source: str) -> str:
    """The name under which the best version of the user's file `source` is written."""
    return f"best{Path(source).suffix or '.sh'}"
