"""CUDA graphs on a CPU: a capture records the operators, and a replay runs them again on the same tensors.

As on a GPU, a replay runs no Python of the model, and overwrites the results of the last. PyTorch's own
`make_graphed_callables` runs on top of this.
"""

import weakref
from contextlib import ExitStack, contextmanager, nullcontext
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from dsbatch.monitor import graph_capture, graphed_stage


class Graph:
    alive = weakref.WeakSet()  # noqa: RUF012
    replays = 0

    def __init__(self):
        self.operations = []
        Graph.alive.add(self)

    @torch.no_grad()
    def replay(self):
        Graph.replays += 1
        for operator, arguments, keywords, results in self.operations:
            if operator.is_view or torch.Tag.inplace_view in operator.tags:
                continue
            for old, new in zip(results, tree_leaves(operator(*arguments, **keywords)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)


class Recording(TorchDispatchMode):
    def __init__(self, graph, **_):
        super().__init__()
        self.graph = graph

    def __torch_dispatch__(self, operator, _, arguments=(), keywords=None):
        if operator is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        result = operator(*arguments, **(keywords or {}))
        kept = tree_map_only(torch.Tensor, lambda each: each.data, (arguments, keywords or {}, result))
        self.graph.operations.append((operator, *kept[:2], tree_leaves(kept[2])))
        return result


@contextmanager
def graphs_on_the_cpu(least_speed_up=0):
    """By default a replay is kept however slow it is, as this one saves no time."""
    idle = ["synchronize", "Stream", "current_stream", "set_stream"]
    idle += ["get_sync_debug_mode", "set_sync_debug_mode"]
    with ExitStack() as stack:
        for patched in (
            patch.multiple(torch.cuda, **dict.fromkeys(idle, lambda *_: None)),
            patch.multiple(torch.cuda, CUDAGraph=Graph, graph=Recording, stream=nullcontext),
            patch.object(torch.cuda.graphs, "graph_pool_handle", lambda: None),
            patch.object(graphed_stage, "can_capture", lambda _: True),
            patch.object(graph_capture, "_LEAST_SPEED_UP", least_speed_up),
        ):
            stack.enter_context(patched)
        yield
