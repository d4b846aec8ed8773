"""The batch sizes and the parallel layout, as a DeepSpeed config states them."""

from dataclasses import dataclass
from typing import Any

from dsbatch.batch import SizeError, Sizes, solve
from dsbatch.jobs.document import lookup

GLOBAL_KEY = "train_batch_size"
MICRO_KEY = "train_micro_batch_size_per_gpu"
ACCUMULATION_KEY = "gradient_accumulation_steps"
SIZE_NAMES = {GLOBAL_KEY: "global_batch", MICRO_KEY: "micro_batch", ACCUMULATION_KEY: "accumulation"}


@dataclass(frozen=True)
class Layout:
    """How the GPUs are split. A size that is None is left to the file."""

    gpus: int
    pp: int | None = None
    tp: int | None = None
    cp: int | None = None

    def resolved(self, config: dict[str, Any]) -> dict[str, int]:
        """The arguments that `solve` takes for this layout."""
        stages = count(lookup(config, "dsbatch", "stages"))
        return {"gpus": self.gpus, "pp": self.pp or stages or 1, "tp": self.tp or 1, "cp": self.cp or 1}


def count(value: Any) -> int | None:
    """`value` if it is a positive whole number."""
    return value if type(value) is int and value > 0 else None


def stated_sizes(config: dict[str, Any]) -> dict[str, int]:
    """The sizes that the config gives as numbers, under `solve`'s names."""
    return {name: config[key] for key, name in SIZE_NAMES.items() if count(config.get(key))}


def size_keys(sizes: Sizes) -> dict[str, int]:
    return {key: getattr(sizes, name) for key, name in SIZE_NAMES.items()}


def launched_sizes(config: dict[str, Any], layout: Layout) -> Sizes:
    """The sizes that DeepSpeed would run this config with."""
    stated = stated_sizes(config)
    if not stated.keys() & {"global_batch", "micro_batch"}:
        raise SizeError(f"The file has neither {GLOBAL_KEY} nor {MICRO_KEY}.", "DeepSpeed needs one: add it.")
    return solve(**layout.resolved(config), **stated)
