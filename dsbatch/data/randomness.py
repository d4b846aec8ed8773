"""The global random generators that a dataset's code may draw from: torch's, Python's and numpy's."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_all(seed: int) -> None:
    for start in (torch.default_generator.manual_seed, random.seed, np.random.seed):
        start(seed)


@contextmanager
def seeded_randomness(seed: int | None = None) -> Iterator[None]:
    """Seed the generators if there is a `seed`, and restore their states at the end of the block."""
    outside = torch.get_rng_state(), random.getstate(), np.random.get_state()
    try:
        if seed is not None:
            seed_all(seed)
        yield
    finally:
        torch.set_rng_state(outside[0])
        random.setstate(outside[1])
        np.random.set_state(outside[2])
