"""What both kinds of source ask of PyTorch's loader workers."""

from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Any

import torch

from dsbatch.errors import LoaderWorkerError, SettingError


@dataclass(frozen=True)
class Workers:
    count: int = 0
    prefetch: int = 2
    pins: bool = False

    def __post_init__(self) -> None:
        if type(self.count) is not int or self.count < 0:
            raise SettingError("num_workers must be a whole number from 0 up.")
        if type(self.prefetch) is not int or self.prefetch < 1:
            raise SettingError("prefetch_factor must be a whole number from 1 up.")
        object.__setattr__(self, "pins", self.pins and torch.cuda.is_available())

    def for_a_whole_step(self, items: int) -> int:
        """How many of a step's items a request needs, for the workers to have the next step ready."""
        return -(-items // (self.count * self.prefetch))


def from_workers(stream: Iterator[Any]) -> Iterator[Any]:
    try:
        while (item := next(stream, None)) is not None:  # `iter` is not called on it again.
            yield item
    except SettingError as error:  # PyTorch has put the worker's traceback before the message.
        raise SettingError(str(error).rpartition("SettingError: ")[2].strip()) from None
    except (RuntimeError, OSError, EOFError) as error:
        # What PyTorch raises for a dead worker depends on the moment, and may be a connection error.
        workers = getattr(stream, "_workers", ())
        ended = wait([worker.sentinel for worker in workers], timeout=1)
        for worker in (each for each in workers if each.sentinel in ended):
            worker.join()
            if code := worker.exitcode:
                raise LoaderWorkerError(f"signal {-code}" if code < 0 else f"exit code {code}") from error
        raise
