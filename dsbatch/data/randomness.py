"""The global random generators that a dataset's code may draw from: torch's, Python's and numpy's."""

import pickle
import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def seed_all(seed: int) -> None:
    for start in (torch.default_generator.manual_seed, random.seed, np.random.seed):
        start(seed)


@contextmanager
def seeded_randomness(seed: int | None = None) -> Iterator[None]:
    """Seed the generators if there is a `seed`, and restore their states at the end of the block."""
    outside = _states()
    try:
        if seed is not None:
            seed_all(seed)
        yield
    finally:
        _set_states(outside)


def state_checksums() -> dict[str, int]:
    of_torch, of_python, of_numpy = _states()
    states = {"torch": of_torch.numpy().tobytes(), "python": of_python, "numpy": of_numpy}
    return {name: zlib.crc32(pickle.dumps(state)) for name, state in states.items()}


class PrivateRandomness:
    """States of the generators that go on from one `in_use` to the next, and that nothing else draws from."""

    def __init__(self, seed: int) -> None:
        with seeded_randomness(seed):
            self._states = _states()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with seeded_randomness():
            _set_states(self._states)
            yield
            self._states = _states()


def _states() -> tuple[Any, ...]:
    return torch.get_rng_state(), random.getstate(), np.random.get_state(legacy=False)


def _set_states(states: tuple[Any, ...]) -> None:
    torch.set_rng_state(states[0])
    random.setstate(states[1])
    np.random.set_state(states[2])
