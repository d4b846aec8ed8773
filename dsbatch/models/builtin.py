"""The built-in models, all made of torchvision's classes."""

import torchvision
from torch import nn

from dsbatch.errors import DsbatchError, did_you_mean

NAMES = ("resnet18", "vgg11", "resnet18-cifar", "vgg11-cifar")


def build_model(name: str, num_classes: int = 10) -> nn.Module:
    """The unsplit model, which loads a run's `model.pt` with `strict=True`.

    `resnet18-cifar` starts with a 3 × 3 convolution and no pooling. `vgg11-cifar` ends in one
    linear layer. The other two are torchvision's, unchanged but for the number of classes.
    """
    if name not in NAMES:
        raise DsbatchError(f'There is no built-in model "{name}". {did_you_mean(name, NAMES)}')
    model: nn.Module = getattr(torchvision.models, name.removesuffix("-cifar"))(num_classes=num_classes)
    if name == "resnet18-cifar":
        model.conv1 = nn.Conv2d(3, 64, kernel_size=3, padding=1, bias=False)
        model.maxpool = nn.Identity()
        initialise(name, model.conv1)
    elif name == "vgg11-cifar":
        model.avgpool = nn.AdaptiveAvgPool2d(1)
        model.classifier = nn.Sequential(nn.Linear(512, num_classes))
        initialise(name, model.classifier)
    return model


def initialise(name: str, part: nn.Module) -> None:
    """Draw the weights of a part of the model `name` from the distributions that torchvision uses."""
    for module in part.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
        elif isinstance(module, nn.Linear) and name.startswith("vgg"):
            nn.init.normal_(module.weight, std=0.01)
        else:
            if isinstance(module, nn.Linear | nn.BatchNorm2d):
                module.reset_parameters()
            continue
        if module.bias is not None:
            nn.init.zeros_(module.bias)
