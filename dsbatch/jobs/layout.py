"""How a job splits its GPUs, by the flags or else by its file."""

import re
from dataclasses import dataclass
from typing import Any

from dsbatch.jobs.document import KeyPath, lookup

# The hyphenated and underscored keys are GPT-NeoX's, which hands DeepSpeed a grid built from them.
PARALLEL_KEYS: dict[str, tuple[KeyPath, ...]] = {
    "pp": (("dsbatch", "stages"), ("pipeline", "stages"), ("pipe-parallel-size",), ("pipe_parallel_size",)),
    "tp": (("model-parallel-size",), ("model_parallel_size",)),
    "cp": (("sequence_parallel_size",),),
}
# Not one of those: DeepSpeed's rule counts these ranks as data-parallel.
AUTOTP_KEY = ("tensor_parallel", "autotp_size")


@dataclass(frozen=True)
class Layout:
    """A parallel size that is None is left to the file."""

    gpus: int | None
    """Ranks over all nodes; None if they are not known."""
    pp: int | None = None
    tp: int | None = None
    cp: int | None = None

    def splits(self, config: dict[str, Any]) -> dict[str, int]:
        """The pipeline, tensor and context-parallel sizes."""
        return {
            name: getattr(self, name) or next(iter(stated_splits(config, name).values()), 1)
            for name in PARALLEL_KEYS
        }

    def resolved(self, config: dict[str, Any]) -> dict[str, int]:
        """The arguments that `solve` takes for this layout."""
        assert self.gpus is not None
        return {"gpus": self.gpus, **self.splits(config)}


def stated_splits(config: dict[str, Any], name: str) -> dict[KeyPath, int]:
    """The keys by which the file gives the parallel size `name`."""
    return {path: size for path in PARALLEL_KEYS[name] if (size := count(lookup(config, *path)))}


def has_auto_stages(config: dict[str, Any]) -> bool:
    return bool(lookup(config, "dsbatch", "stages") == "auto")


def count(value: Any) -> int | None:
    """The positive whole number that `value` is, or was meant to be before it got quotes."""
    if isinstance(value, str) and re.fullmatch(r"[0-9]{1,18}", value):
        value = int(value)
    return value if type(value) is int and value > 0 else None
