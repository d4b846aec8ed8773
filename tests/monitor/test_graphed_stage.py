"""Replayed passes give the gradients of eager ones, and a model that cannot be replayed falls back."""

import copy
import random
import threading

import pytest
import torch
from torch import nn

from dsbatch.monitor import graph_capture
from dsbatch.monitor.graphed_stage import GraphedStage
from tests.emulated_gpu.graphs import Graph


@pytest.fixture(autouse=True)
def at_any_speed(gpu, monkeypatch):
    """An emulated replay saves no time."""
    monkeypatch.setattr(graph_capture, "_LEAST_SPEED_UP", 0)
    Graph.alive.clear()


class Odd(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.calls, self.unused = function, 0, nn.Parameter(torch.ones(1))
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, value):
        self.calls += 1
        return self.function(self, value)


def model(last=None):
    torch.manual_seed(0)
    layers = [nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(8, 3)]
    return nn.Sequential(*layers, Odd(last or (lambda _, value: value))).cuda()


def step(module, sizes, in_flight=2):
    """Accumulates as a pipeline's stage does, and returns all that the step has computed."""
    torch.manual_seed(sum(sizes))
    inputs, waiting = [torch.randn(size, 6, device="cuda", requires_grad=True) for size in sizes], []
    for value in inputs:
        waiting.append(module(value))
        if len(waiting) == in_flight:
            waiting.pop(0).square().sum().backward()
    for output in waiting:
        output.square().sum().backward()
    gradients = [each.grad for each in (*inputs, *module.parameters())]
    with torch.no_grad():
        for each in module.parameters():
            each -= 0 if each.grad is None else 0.01 * each.grad
    module.zero_grad()
    return gradients, copy.deepcopy(list(module.buffers())), torch.cuda.get_rng_state()


def test_replays_accumulate_as_eager_passes_do():
    plain, graphed, notes = model(), model(), []
    stage, before = GraphedStage(graphed, notes.append), Graph.replays
    for number, sizes in enumerate([[4] * 5, [4] * 5, [4, 4, 3], [4] * 5]):
        calls = graphed[-1].calls
        with stage.step(is_active=True, is_full=3 not in sizes):
            found = step(graphed, sizes)
        torch.testing.assert_close(found, step(plain, sizes))
        assert stage.has_captured == (number == 0)
        assert number == 0 or graphed[-1].calls - calls == sizes.count(3)
    assert (notes, len(Graph.alive)) == ([], 4)
    assert Graph.replays > before
    stage.release()
    assert not Graph.alive


def test_passes_outside_a_training_step_are_eager():
    graphed = model()
    stage = GraphedStage(graphed, print)
    step(graphed, [4])
    with stage.step(is_active=False, is_full=True):
        step(graphed, [4])
    with stage.step(is_active=True, is_full=True), torch.no_grad():
        graphed(torch.zeros(4, 6, device="cuda"))
    assert (graphed[-1].calls, stage.has_captured) == (3, False)


def replacing(module, value):
    module.seen = module.seen + 1
    return value


@pytest.mark.parametrize(
    ("last", "least_speed_up", "cause"),
    [
        (lambda _, value: value * (value.abs().max().item() > 0), 0, "synchronizing"),
        (lambda _, value: value * torch.rand(()), 0, "random numbers on the host"),
        (lambda _, value: value * (random.random() < 2), 0, "random numbers on the host"),
        (replacing, 0, "replaces a buffer"),
        (None, 1e9, "a replay takes"),
    ],
)
def test_what_cannot_be_replayed_runs_eagerly_with_one_note(monkeypatch, last, least_speed_up, cause):
    monkeypatch.setattr(graph_capture, "_LEAST_SPEED_UP", least_speed_up)
    plain, graphed, notes = model(last), model(last), []
    stage = GraphedStage(graphed, notes.append)
    for _ in range(2):
        with stage.step(is_active=True, is_full=True):
            found = step(graphed, [4, 4])
        torch.testing.assert_close(found, step(plain, [4, 4]))
    [note] = notes
    assert "at micro-batch 4" in note
    assert cause in note
    assert not Graph.alive


def test_a_value_from_python_that_changes_is_noticed():
    graphed, notes = model(lambda module, value: value * module.calls), []
    with GraphedStage(graphed, notes.append).step(is_active=True, is_full=True):
        step(graphed, [4])
    assert "differs from the eager pass in its output" in notes[0]


def test_a_replay_that_gives_nan_is_noticed(monkeypatch):
    def replay(graph):
        usual(graph)
        for *_, results in graph.operations:
            for each in results:
                if isinstance(each, torch.Tensor) and each.shape == (4, 3):
                    each.fill_(torch.nan)

    graphed, notes, usual = model(), [], Graph.replay
    monkeypatch.setattr(Graph, "replay", replay)
    with GraphedStage(graphed, notes.append).step(is_active=True, is_full=True):
        step(graphed, [4])
    assert "differs from the eager pass in its output" in notes[0]


def test_gradients_arrive_in_one_order_from_a_replay_and_from_an_eager_pass():
    graphed, arrived, before = model(), [], Graph.replays
    for name, parameter in graphed.named_parameters():
        parameter.register_post_accumulate_grad_hook(lambda _, name=name: arrived.append(name))
    stage, orders = GraphedStage(graphed, print, keeps_order=True), []
    for is_active in (False, True):
        with stage.step(is_active=is_active, is_full=True):
            graphed(torch.randn(4, 6, device="cuda")).sum().backward()
        orders.append(arrived[:])
        arrived.clear()
    assert Graph.replays > before
    assert orders[0] == orders[1]
    assert len(orders[0]) >= 6


def test_a_loaders_thread_may_pin_memory_during_the_capture():
    def beside_a_loader(_, value):
        loader = threading.Thread(target=torch.zeros(1).pin_memory)
        loader.start()
        loader.join()
        return value

    graphed, notes = model(beside_a_loader), []
    stage = GraphedStage(graphed, notes.append)
    with stage.step(is_active=True, is_full=True):
        step(graphed, [4])
    assert (notes, len(Graph.alive)) == ([], 2)
