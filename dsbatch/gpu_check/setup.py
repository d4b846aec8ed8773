"""Where, and at what size, the checks run."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class CheckSetup:
    device: str
    """`cpu` or `cuda`."""
    gpus: int
    """The usable GPUs of this machine, or 0 on CPU ranks."""
    is_small: bool
    """True for tiny models and few steps. Speed and accuracy then have no target."""
    folder: Path
    """A scratch folder that all checks and ranks share."""

    @property
    def is_cuda(self) -> bool:
        return self.device == "cuda"
