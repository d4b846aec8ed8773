"""The checks' models: two Llamas, and ResNet18 and VGG11 with fewer channels for the small size."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from torch import nn
from torchvision.models.resnet import BasicBlock

NARROW_RESNET18 = f"{__name__}:narrow_resnet18"
NARROW_VGG11 = f"{__name__}:narrow_vgg11"
SHALLOW_RESNET = f"{__name__}:shallow_resnet"
SHALLOW_WIDTHS = (8, 16)
LLAMA_1B: dict[str, Any] = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
TINY_LLAMA: dict[str, Any] = {
    "model_type": "llama",
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_CLASSES = 10


def narrow_resnet18() -> nn.Module:
    return nn.Sequential(*resnet_layers(resnet18_widths(8)))


def shallow_resnet() -> nn.Module:
    """Two blocks, for a check that needs no activations large enough to matter to a budget."""
    return nn.Sequential(*resnet_layers(SHALLOW_WIDTHS))


def narrow_vgg11() -> nn.Module:
    layers: list[nn.Module] = []
    for widths in ((3, 16), (16, 16), (16, 16, 16), (16, 32, 32), (32, 32, 32)):
        for inputs, outputs in pairwise(widths):
            convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
            nn.init.kaiming_normal_(convolution.weight)
            layers.append(nn.Sequential(convolution, nn.ReLU()))
        layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers, _head(32))


def resnet18_widths(first: int) -> tuple[int, ...]:
    """The channels of each residual block. The real ResNet18 starts with 64."""
    return tuple(first * factor for factor in (1, 1, 2, 2, 4, 4, 8, 8))


def resnet_layers(widths: Sequence[int]) -> list[nn.Module]:
    """A stem, a residual block of each width, and a classifier."""
    first = widths[0]
    stem = nn.Sequential(
        nn.Conv2d(3, first, 7, 2, 3, bias=False), nn.BatchNorm2d(first), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    )
    blocks = [_block(inputs, outputs) for inputs, outputs in pairwise((first, *widths))]
    return [stem, *blocks, _head(widths[-1])]


def _block(inputs: int, outputs: int) -> nn.Module:
    block: nn.Module
    if inputs == outputs:
        block = BasicBlock(inputs, outputs)
    else:
        shortcut = nn.Sequential(nn.Conv2d(inputs, outputs, 1, 2, bias=False), nn.BatchNorm2d(outputs))
        block = BasicBlock(inputs, outputs, 2, shortcut)
    return block


def _head(channels: int) -> nn.Module:
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, _CLASSES))
