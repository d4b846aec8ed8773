"""In random scripts, each word and exported variable of the launch is the one that bash passes, or unknown.

`DSBATCH_TEST_SCRIPTS=20000 DSBATCH_TEST_SEED=7` draws more scripts, and others.
"""

import os
import re
import subprocess

from dsbatch.errors import UnreadableError
from dsbatch.job_files.scripts.script import interpret
from dsbatch.job_files.shell.text import GAP
from tests.job_files.shell.drawn_scripts import NAMES, drawn_script

COUNT = int(os.environ.get("DSBATCH_TEST_SCRIPTS", 300))
SEED = os.environ.get("DSBATCH_TEST_SEED", "0")
UNSET = "(unset)"
_VARIABLES = " ".join(f'"${{{name}-{UNSET}}}"' for name in NAMES)
PROGRAM = f"#!/bin/sh\nprintf '%s\\0' {_VARIABLES} \"$@\"\n"


def run_by_bash(text, folder):
    """The launch's variables and words. None if bash reports an error, as the script is then broken."""
    (folder / "run.sh").write_text(text, encoding="utf-8")
    environment = {"PATH": f"{folder}:{os.defpath}", "HOME": "/home/user", "LC_ALL": "C.UTF-8"}
    result = subprocess.run(
        ["bash", "run.sh"], cwd=folder, env=environment, capture_output=True, input=b"", timeout=60
    )
    values = result.stdout.decode(errors="replace").split("\0")[:-1]
    return None if result.stderr or not values else (values[: len(NAMES)], values[len(NAMES) :])


def read_by_dsbatch(text):
    """The launch's variables and words, or None if the script is refused."""
    try:
        script = interpret("run.sh", text, {}, lambda call: "train.py" in [word.chars for word in call.words])
    except UnreadableError:
        return None
    if not script.calls or script.trace.unread:
        return None
    call = script.calls[-1]
    words = [word.chars for word in call.words]
    variables = [call.environment[name].chars if name in call.environment else UNSET for name in NAMES]
    return variables, words[words.index("train.py") :]


def agrees(read, passed):
    """A word with an unknown part may split into any number of words. Each other word must be exact."""
    pattern = "".join("(?:.*\0)?" if GAP in word else f"{re.escape(word)}\0" for word in read)
    return bool(re.fullmatch(pattern, "".join(f"{word}\0" for word in passed), re.DOTALL))


def outcome(text, folder):
    if (passed := run_by_bash(text, folder)) is None:
        return "broken"
    if (read := read_by_dsbatch(text)) is None:
        return "refused"
    if read == passed:
        return "exact"
    variables = all(agrees([mine], [real]) for mine, real in zip(read[0], passed[0], strict=True))
    return "unknown" if variables and agrees(read[1], passed[1]) else "wrong"


def test_a_value_is_right_or_unknown(tmp_path):
    (tmp_path / "python").write_text(PROGRAM)
    (tmp_path / "python").chmod(0o755)
    scripts = [drawn_script(f"{SEED} {number}") for number in range(COUNT)]
    outcomes = {text: outcome(text, tmp_path) for text in scripts}
    wrong = sorted((text for text in outcomes if outcomes[text] == "wrong"), key=len)
    assert not wrong, f"{len(wrong)} scripts are misread. The shortest is:\n{wrong[0]}"
    valid = [result for result in outcomes.values() if result != "broken"]
    assert len(valid) > 0.7 * COUNT
    assert valid.count("exact") > 0.5 * len(valid)
    assert valid.count("refused") < 0.02 * len(valid)
