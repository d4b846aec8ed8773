"""The config.json of a Hugging Face model in a folder."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any


def local_model_config(model: str) -> dict[str, Any]:
    """Empty for a model on the Hub, and for a file that cannot be read, which transformers reports."""
    content = None
    with suppress(OSError, ValueError, RecursionError):
        if (path := Path(model, "config.json")).is_file():
            content = json.loads(path.read_text(encoding="utf-8"))
    return content if isinstance(content, dict) else {}
