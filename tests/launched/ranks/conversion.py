"""The cases of test_conversion.py that train `layer_specs` on a stock `PipelineModule`."""

import sys
from functools import partial

import deepspeed
import torch
from deepspeed.pipe import PipelineModule
from torch.utils.data import default_collate

import dsbatch
from tests.launched.test_conversion import STOCK


def trained(name):
    factory, dataset, loss, extra = STOCK[name]
    torch.manual_seed(0)
    model, batches = factory(), [default_collate(dataset[start : start + 4]) for start in range(0, 32, 4)]
    specs = dsbatch.layer_specs(model, default_collate(dataset[:1])[0])
    pipeline = PipelineModule(specs, num_stages=3, loss_fn=loss, partition_method="uniform")
    config = {"train_batch_size": 16, "train_micro_batch_size_per_gpu": 4, "gradient_clipping": 0, **extra}
    config["optimizer"] = {"type": "SGD", "params": {"lr": 0.1}}
    trainable = [parameter for parameter in pipeline.parameters() if parameter.requires_grad]
    engine = deepspeed.initialize(model=pipeline, model_parameters=trainable, config=config)[0]
    if "bf16" in extra:
        batches = [((tokens, weights.bfloat16()), target) for (tokens, weights), target in batches]
    losses = [engine.train_batch(iter(batches[start : start + 4])).item() for start in (0, 4)]
    if name == "masks and tied weights":  # Through DeepSpeed's own checkpoint.
        engine.save_checkpoint(sys.argv[-1])
        for parameter in trainable:
            parameter.data.zero_()
        engine.load_checkpoint(sys.argv[-1])
    return [*losses, engine.eval_batch(iter(batches)).item()], dsbatch.gather_state_dict(engine)


CASES = {name: partial(trained, name) for name in STOCK}
