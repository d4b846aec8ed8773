"""The global random generators that a dataset or a model may draw from: torch's, Python's and numpy's."""

import pickle
import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

RandomState = dict[str, Any]


def random_state(device: torch.device | None = None) -> RandomState:
    """The state of the host's generators, and of the device's if that is a GPU."""
    state: RandomState = {"cpu": torch.get_rng_state(), "python": random.getstate()}
    state["numpy"] = np.random.get_state(legacy=False)
    if device and device.type == "cuda":
        state["cuda"] = torch.cuda.get_rng_state(device)
    return state


def storable(state: RandomState) -> RandomState:
    """The state in types that `torch.load` accepts with `weights_only`."""
    return state | {"numpy": tree_map_only(np.ndarray, np.ndarray.tolist, state["numpy"])}


def set_random_state(state: RandomState, device: torch.device | None = None) -> None:
    """numpy's is left alone if the program has switched to another kind of generator since."""
    torch.set_rng_state(state["cpu"].clone())
    random.setstate(state["python"])
    of_numpy = state["numpy"]  # A checkpoint may have it as a tuple, which starts with the kind.
    kind = of_numpy["bit_generator"] if isinstance(of_numpy, dict) else of_numpy[0]
    if kind == type(np.random.get_bit_generator()).__name__:  # type: ignore[attr-defined, unused-ignore]
        np.random.set_state(of_numpy)
    if "cuda" in state and device and device.type == "cuda":
        torch.cuda.set_rng_state(state["cuda"].clone(), device)


def seed_all(seed: int) -> None:
    for start in (torch.default_generator.manual_seed, random.seed, np.random.seed):
        start(seed)


@contextmanager
def seeded_randomness(seed: int | None = None) -> Iterator[None]:
    """Seed the generators if there is a `seed`, and restore their states at the end of the block."""
    outside = random_state()
    try:
        if seed is not None:
            seed_all(seed)
        yield
    finally:
        set_random_state(outside)


def state_checksums() -> dict[str, int]:
    states = random_state()
    states["torch"] = states.pop("cpu").numpy().tobytes()
    return {name: zlib.crc32(pickle.dumps(state)) for name, state in states.items()}


class PrivateRandomness:
    """States of the generators that go on from one `in_use` to the next, and that nothing else draws from."""

    def __init__(self, seed: int) -> None:
        with seeded_randomness(seed):
            self._state = random_state()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with seeded_randomness():
            set_random_state(self._state)
            yield
            self._state = random_state()
