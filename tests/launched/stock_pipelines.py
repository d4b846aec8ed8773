"""Ranks that train `layer_specs` on a stock `PipelineModule`, with nothing else of dsbatch."""

import sys
from pathlib import Path

import deepspeed
import torch
from deepspeed.pipe import PipelineModule
from torch.utils.data import default_collate

import dsbatch
from dsbatch.integrations.deepspeed.accelerator import world
from dsbatch.integrations.deepspeed.startup import join_ranks
from tests.launched.reference import make_exact
from tests.launched.test_conversion import STOCK

join_ranks()
make_exact()
results = {}
for name, (factory, dataset, loss, extra) in STOCK.items():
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
        engine.save_checkpoint(Path(sys.argv[-1]).parent)
        for parameter in trainable:
            parameter.data.zero_()
        engine.load_checkpoint(Path(sys.argv[-1]).parent)
    results[name] = [*losses, engine.eval_batch(iter(batches)).item()], dsbatch.gather_state_dict(engine)
if engine.global_rank == 0:
    torch.save(results, Path(sys.argv[-1]))
world().barrier()
