"""Ranks that train under `attach` at the largest allowed micro-batch, so that only a smaller one is tried."""

import copy
import json
import sys
import time
from collections import Counter
from pathlib import Path

from dsbatch.runtime.entry import joined

with joined():
    import torch
    from torch.nn.functional import cross_entropy

    import dsbatch
    from dsbatch.data.sampling import epoch_order
    from dsbatch.integrations.deepspeed.startup import start_engine, stop_engine
    from tests.launched import toys
    from tests.launched.reference import make_exact

    def train(zero_stage, seconds_of, extra=(), **options):
        """The sizes of each step's micro-batches, and the largest error of a step's loss."""
        torch.manual_seed(0)
        plain, dataset, sizes = toys.small(), toys.of_2048()[0], []
        config = {
            "train_batch_size": 64,
            "train_micro_batch_size_per_gpu": 4,
            "gradient_clipping": 0,
            "optimizer": {"type": "SGD", "params": {"lr": 0.1}},
            "zero_optimization": {"stage": zero_stage, "reduce_bucket_size": 1000},
            "zero_allow_untested_optimizer": True,
        }
        engine = start_engine(lambda: copy.deepcopy(plain), config)

        def loss_fn(engine, batch):
            sizes[-1][len(batch[0])] += 1
            time.sleep(seconds_of(len(batch[0])))
            return cross_entropy(engine(batch[0]), batch[1])

        samples = [(*sample, *extra) for sample in dataset]
        optimizer, errors = torch.optim.SGD(plain.parameters(), 0.1), []
        with dsbatch.attach(
            engine, samples, loss_fn=loss_fn, memory_budget="90%", max_micro_batch=4, **options
        ) as monitor:
            steps = monitor.epoch()
            for indices in epoch_order(len(dataset), 0, 0).reshape(-1, 64)[:7]:
                sizes.append(Counter())
                images, labels = dataset[indices]
                (loss := cross_entropy(plain(images), labels)).backward()
                optimizer.step()
                optimizer.zero_grad()
                errors.append(abs(next(steps).loss - loss.item()))
        stop_engine(engine)
        return {"sizes": [sorted(each.items()) for each in sizes], "error": max(errors)}

    make_exact()
    results = {
        "slower": train(2, lambda _: 0.05),
        "slower at ZeRO 3": train(3, lambda _: 0.05, weight_fn=lambda batch: len(batch[1])),
        "faster": train(0, lambda size: 0.15 * (size == 4)),
        "with text": train(0, lambda _: 0.02, ["a name"]),
    }
    if torch.distributed.get_rank() == 0:
        Path(sys.argv[-1]).write_text(json.dumps(results))
