"""A job's world size and parallel sizes, from the command line or else from its config."""

import re
from dataclasses import dataclass
from typing import Any

from dsbatch.job_files.syntax.document import KeyPath, lookup

# The pipe-parallel and model-parallel keys are GPT-NeoX's, which builds DeepSpeed's process grid from them.
PARALLEL_KEYS: dict[str, tuple[KeyPath, ...]] = {
    "pp": (("dsbatch", "stages"), ("pipeline", "stages"), ("pipe-parallel-size",), ("pipe_parallel_size",)),
    "tp": (("model-parallel-size",), ("model_parallel_size",)),
    "cp": (("sequence_parallel_size",),),
}
# AutoTP is not in PARALLEL_KEYS, because DeepSpeed's batch-size rule counts its ranks as data-parallel.
AUTOTP_KEY = ("tensor_parallel", "autotp_size")


@dataclass(frozen=True)
class Layout:
    """The world size and the parallel sizes. A parallel size that is None is read from the config."""

    gpus: int | None
    """The world size; None if it is not known."""
    pp: int | None = None
    tp: int | None = None
    cp: int | None = None

    def splits(self, config: dict[str, Any]) -> dict[str, int]:
        """The pipeline, tensor and context-parallel sizes."""
        return {
            name: getattr(self, name) or next(iter(stated_parallel_sizes(config, name).values()), 1)
            for name in PARALLEL_KEYS
        }

    def resolved(self, config: dict[str, Any]) -> dict[str, int]:
        """The arguments that `solve` takes for this layout."""
        assert self.gpus is not None
        return {"gpus": self.gpus, **self.splits(config)}


def stated_parallel_sizes(config: dict[str, Any], name: str) -> dict[KeyPath, int]:
    """Each key by which the config sets the parallel size `name`, with its value."""
    return {path: size for path in PARALLEL_KEYS[name] if (size := count(lookup(config, *path)))}


def has_auto_stages(config: dict[str, Any]) -> bool:
    return bool(lookup(config, "dsbatch", "stages") == "auto")


def count(value: Any) -> int | None:
    """`value` as a positive integer, even if it is quoted, such as "4". None for anything else."""
    if isinstance(value, str) and re.fullmatch(r"[0-9]{1,18}", value):
        value = int(value)
    return value if type(value) is int and value > 0 else None
