"""BatchNorm in groups, against PyTorch's own module on one group after another."""

import copy
from contextlib import ExitStack

import pytest
import torch
from torch import nn

from dsbatch.models.norm_groups import NormGroups, group_batch_norm, install

NORMS = {
    "features": (lambda: nn.BatchNorm1d(6), (6,)),
    "sequence": (lambda: nn.BatchNorm1d(6, momentum=0.3), (6, 5)),
    "small image": (lambda: nn.BatchNorm2d(6), (6, 3, 2)),
    "large image": (lambda: nn.BatchNorm2d(6), (6, 24, 20)),
    "volume": (lambda: nn.BatchNorm3d(6), (6, 2, 3, 2)),
    "cumulative": (lambda: nn.BatchNorm2d(6, momentum=None), (6, 3, 2)),
    "no weights": (lambda: nn.BatchNorm2d(6, affine=False), (6, 3, 2)),
    "no statistics": (lambda: nn.BatchNorm2d(6, track_running_stats=False), (6, 3, 2)),
}


@pytest.mark.parametrize("samples", [8, 24, 22])
@pytest.mark.parametrize("is_channels_last", [False, True])
@pytest.mark.parametrize("name", NORMS)
def test_groups_give_the_output_gradients_and_statistics_of_separate_batches(name, is_channels_last, samples):
    torch.manual_seed(0)
    make, shape = NORMS[name]
    plain = make()
    for parameter in plain.parameters():
        nn.init.normal_(parameter)
    grouped = copy.deepcopy(plain)
    group_batch_norm(grouped, 4)
    batch, gradient = 2 * torch.randn(samples, *shape) + 1, torch.randn(samples, *shape)
    if is_channels_last:
        batch = batch.movedim(1, -1).contiguous().movedim(-1, 1)
    batch.requires_grad_()

    def results(module, output):
        return (
            output,
            torch.autograd.grad(output, [batch, *module.parameters()], gradient),
            module.state_dict(),
        )

    expected = results(plain, torch.cat([plain(group) for group in batch.split(4)]))
    found = results(grouped, grouped(batch))
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)
    assert found[0].stride() == expected[0].stride()


class Conditional(nn.BatchNorm1d):
    def forward(self, value, scale):
        return super().forward(value) * scale


@pytest.mark.parametrize(
    ("norm", "arguments"),
    [(nn.BatchNorm1d(3), [torch.randn(24, 3)]), (Conditional(3), [torch.randn(8, 3), torch.randn(8, 1)])],
    ids=["tokens as rows", "a second input"],
)
def test_an_input_that_is_not_the_batch_runs_whole_and_is_reported(norm, arguments):
    expected, groups = copy.deepcopy(norm)(*arguments), NormGroups(4)
    groups.micro_batches = {8}
    with ExitStack() as undo:
        install(groups.forwards_for(norm), undo)
        assert torch.equal(norm(*arguments), expected)
    assert groups.is_missed
    assert "forward" not in vars(norm)
