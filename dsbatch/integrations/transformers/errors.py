"""The error of a Trainer's batch that does not fit."""

import torch

from dsbatch.errors import DsbatchError


class OutOfMemoryAsLoaded(DsbatchError, torch.cuda.OutOfMemoryError):
    """An OOM in a batch that cannot be smaller. Code that catches PyTorch's own error catches it too."""
