"""The environment that puts `site/sitecustomize.py` into every Python process of a user's command."""

import base64
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_VARIABLE = "PYTHON_DSBATCH_HOOK"
"""DeepSpeed's launcher exports to the other nodes the variables whose names start with PYTHON."""


def with_hook(environment: Mapping[str, str], **settings: Any) -> dict[str, str]:
    """With no settings, the hook leaves a Trainer alone, and only protects the user's `.deepspeed_env`."""
    folders = filter(None, [str(Path(__file__).with_name("site")), environment.get("PYTHONPATH")])
    encoded = base64.urlsafe_b64encode(json.dumps(settings).encode())  # Launchers pass it through a shell.
    # accelerate saves no value that has a space, even where a script has dropped the hook from PYTHONPATH.
    return {**environment, "PYTHONPATH": os.pathsep.join(folders), _VARIABLE: f"{encoded.decode()} "}
