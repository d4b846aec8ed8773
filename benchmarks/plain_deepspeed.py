"""The baseline: ResNet18 or VGG11 on a two-stage pipeline, as one writes it without dsbatch.

Launched by itself, it times steps at micro-batch 8 with DeepSpeed's own cut, the settings of
DeepSpeed's pipeline tutorial.
"""

import json
import os
import sys
import time
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from typing import Any

import deepspeed
import torch
import torchvision
from deepspeed.pipe import PipelineModule
from torch import nn

GLOBAL_BATCH = 256


def vgg11() -> list[nn.Module]:
    model = torchvision.models.vgg11(num_classes=10)
    return [*model.features, model.avgpool, nn.Flatten(), *model.classifier]


def resnet18() -> list[nn.Module]:
    model = torchvision.models.resnet18(num_classes=10)
    return [
        nn.Sequential(model.conv1, model.bn1, model.relu, model.maxpool),
        *model.layer1,
        *model.layer2,
        *model.layer3,
        *model.layer4,
        nn.Sequential(model.avgpool, nn.Flatten(), model.fc),
    ]


def start(
    micro_batch: int,
    cut: int | None = None,
    name: str = "resnet18",
    global_batch: int = GLOBAL_BATCH,
    *,
    fused: bool = False,
) -> Any:
    layers = {"resnet18": resnet18, "vgg11": vgg11}[name]()

    class Pipeline(PipelineModule):
        def _partition_layers(self, method: str = "parameters") -> None:
            if cut is None:
                super()._partition_layers(method)
            else:
                self.parts = [0, cut, len(layers)]
                self._set_bounds(*self.parts[self.stage_id : self.stage_id + 2])

    pipeline = Pipeline(layers, num_stages=2, loss_fn=nn.CrossEntropyLoss())
    config = {
        "train_batch_size": global_batch,
        "train_micro_batch_size_per_gpu": micro_batch,
        "gradient_clipping": 1.0,
        "optimizer": {
            "type": "AdamW",
            "params": {"lr": 0.001, "torch_adam": True} | ({"fused": True} if fused else {}),
        },
    }
    return deepspeed.initialize(model=pipeline, model_parameters=pipeline.parameters(), config=config)[0]


def batches(micro_batch: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Ready-made micro-batches, so that the baseline pays nothing for its data."""
    torch.manual_seed(0)
    count = 4096 - 4096 % micro_batch
    images, labels = torch.randn(count, 3, 32, 32), torch.randint(10, (count,))
    return cycle(zip(images.split(micro_batch), labels.split(micro_batch), strict=True))


def main(steps: int, result: Path) -> None:
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // 2))
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed()
    engine, data, seconds = start(micro_batch=8), batches(8), []
    for _ in range(steps):
        begin = time.perf_counter()
        engine.train_batch(data).item()
        seconds.append(time.perf_counter() - begin)
    if engine.global_rank == 0:
        result.write_text(json.dumps({"seconds": seconds, "cuts": [int(engine.module.parts[1])]}))


if __name__ == "__main__":
    main(int(sys.argv[-2]), Path(sys.argv[-1]))
