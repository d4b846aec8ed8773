"""Where a model can be cut: its modules in the order of its forward pass, grouped into layers."""

from torch import nn
from torchvision.models import VGG, ResNet

Parts = list[tuple[str, nn.Module]]
"""Modules to run one after another, each with its name in the unsplit model."""


def split(model: nn.Module) -> list[Parts]:
    """The model's layers. One whose forward pass is not known to be a chain stays a single layer."""
    forward = type(model).forward
    if type(model) is ResNet:
        return _resnet(model)
    if type(model) is VGG:
        return _vgg(model)
    if forward is nn.Sequential.forward and len(model._modules) > 0:
        return [[part] for part in _children(model, "")]
    return [[("", model)]]


def _resnet(model: nn.Module) -> list[Parts]:
    """The stem, each block, and the head."""
    blocks = [part for n in range(1, 5) for part in _children(model, f"layer{n}")]
    head = [*_named(model, "avgpool"), ("flatten", nn.Flatten()), *_named(model, "fc")]
    return [_named(model, "conv1", "bn1", "relu", "maxpool"), *([block] for block in blocks), head]


def _vgg(model: nn.Module) -> list[Parts]:
    """A layer for each convolution and each linear map, with what follows it."""
    layers: list[Parts] = []
    # The pooling stretches a small feature map to 7 × 7, so it goes after the cut: less to send.
    waiting: Parts = []
    for section in ("features", "classifier"):
        for name, module in _children(model, section):
            if not layers or isinstance(module, nn.Conv2d | nn.Linear):
                layers.append([])
            layers[-1] += [*waiting, (name, module)]
            waiting = []
        waiting = [*_named(model, "avgpool"), ("flatten", nn.Flatten())]
    return layers


def _named(model: nn.Module, *names: str) -> Parts:
    return [(name, model.get_submodule(name)) for name in names]


def _children(model: nn.Module, name: str) -> Parts:
    # Not named_children(), which skips the second use of a module, such as one ReLU used throughout.
    children = model.get_submodule(name)._modules.items()
    return [(f"{name}.{key}".lstrip("."), child) for key, child in children if child is not None]
