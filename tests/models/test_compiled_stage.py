import copy

import pytest
import torch
from torch import nn

from dsbatch.models.compiled_stage import CompiledStage


@pytest.mark.parametrize("works", [True, False])
def test_one_shape_is_compiled_once_and_a_missing_compiler_gives_a_note(monkeypatch, works):
    def compiler(graph, _):
        graphs.append(graph)
        if not works:
            raise RuntimeError("No working C++ compiler found")
        return graph

    graphs, notes, compile_with = [], [], torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, **more: compile_with(function, backend=compiler, **more)
    )
    plain = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh())
    CompiledStage(compiled := copy.deepcopy(plain), notes.append)
    for size in (5, 5, 3, 5):
        value = torch.randn(size, 4)
        for model in (plain, compiled):
            model(value).square().sum().backward()
    torch.testing.assert_close(compiled.eval()(value), plain.eval()(value))
    torch.testing.assert_close(compiled[0].weight.grad, plain[0].weight.grad)
    assert len(graphs) == 1
    assert ["C++ compiler" in note for note in notes] == [True] * (not works)
