"""CUDA graphs: a capture records the GPU's operators, and a replay runs them again on the same tensors.

As on a GPU, a replay runs no Python of the model, and overwrites the results of the last. PyTorch's own
`graph` and `make_graphed_callables` run on top of this.
"""

import threading
import weakref

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.emulated_gpu import runtime
from tests.emulated_gpu.operators import execute


class Graph:
    alive = weakref.WeakSet()  # noqa: RUF012
    replays = 0

    def __init__(self, keep_graph=False):
        self.operations = []
        self.is_invalid = False
        Graph.alive.add(self)

    def capture_begin(self, pool=None, capture_error_mode="global", **_):
        self._thread = threading.current_thread()
        self._is_global = capture_error_mode == "global"
        runtime.current.capture = self

    def capture_end(self):
        runtime.current.capture = None
        if self.is_invalid:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")

    def forbids(self, thread):
        """True if that thread must neither wait for the device nor pin memory during the capture."""
        return self._is_global or thread is self._thread

    def add(self, operator, args, kwargs, result, gpu):
        if not operator.is_view and torch.Tag.inplace_view not in operator.tags:
            args, kwargs, result = tree_map_only(torch.Tensor, lambda t: t.data, (args, kwargs, result))
            self.operations.append((operator, args, kwargs, gpu, tree_leaves(result)))

    def replay(self):
        Graph.replays += 1
        with torch.no_grad(), torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            for operator, args, kwargs, gpu, results in self.operations:
                values = tree_leaves(execute(operator, args, kwargs, gpu))
                for result, value in zip(results, values, strict=True):
                    if isinstance(result, torch.Tensor) and result.data_ptr() != value.data_ptr():
                        result.data.copy_(value)
