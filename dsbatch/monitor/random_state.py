"""Reading and setting the state of all global random generators."""

import ctypes
import random
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only


def random_state(device: torch.device) -> dict[str, Any]:
    """The state of all random generators, in types that `torch.load` accepts with `weights_only`."""
    state = {"cpu": torch.get_rng_state(), "python": random.getstate(), "numpy": _NUMPY_STATE.read()}
    if device.type == "cuda":
        state["cuda"] = torch.cuda.get_rng_state(device)
    return state


def set_random_state(state: dict[str, Any], device: torch.device) -> None:
    torch.set_rng_state(state["cpu"].clone())
    random.setstate(state["python"])
    _set_numpy_state(state["numpy"])
    if "cuda" in state and device.type == "cuda":
        torch.cuda.set_rng_state(state["cuda"].clone(), device)


def _set_numpy_state(state: Any) -> None:
    """It is left alone if the program has switched to another kind of generator since."""
    kind = type(_bit_generator()).__name__
    if isinstance(state, dict):
        if state["bit_generator"] == kind:
            np.random.set_state(state)
    elif state[0] == kind:
        name, key, place, has_gauss, gauss = state
        np.random.set_state((name, key.numpy().astype(np.uint32), place, has_gauss, gauss))


def _bit_generator() -> Any:
    return np.random.get_bit_generator()  # type: ignore[attr-defined, unused-ignore]


class _NumpyState:
    """Caches `numpy.random.get_state`, which takes 1% of a short step. Few steps change the state."""

    _BYTES = 625 * 4  # The Mersenne Twister's words, and its position in them.

    def __init__(self) -> None:
        self._memory = b""
        self._state: tuple[Any, ...] = ()

    def read(self) -> Any:
        generator = _bit_generator()
        if type(generator) is not np.random.MT19937:
            return tree_map_only(np.ndarray, np.ndarray.tolist, np.random.get_state(legacy=False))
        memory = ctypes.string_at(generator.ctypes.state_address, self._BYTES)
        # A draw from a normal distribution caches a second value for the next call, and that value is stored
        # outside this memory.
        if memory != self._memory or self._state[3]:
            name, key, *rest = np.random.get_state()
            self._memory = memory
            self._state = name, torch.from_numpy(np.asarray(key, dtype=np.int64)), *rest
        return self._state


_NUMPY_STATE = _NumpyState()
