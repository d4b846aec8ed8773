"""Made-up profiles, whose true costs the tests know."""

import random

from dsbatch.cost_model.profile import Overhead, Passes, Profile, Sharding, Transfer, Weights
from dsbatch.units import GIB, MIB

SIZES = [2, 8, 64]
JOB = {
    "train_batch_size": 64,
    "optimizer": {"type": "AdamW"},
    "dsbatch": {"model": "resnet18", "dataset": "synthetic", "stages": 2, "cuts": [1], "monitor": {}},
}


def made_up(seed=0, layers=6, clipping=1.0):
    """channels_last takes 0.8 of the time, bf16 0.5, and checkpointing 1.3 with 0.1 of the activations."""
    draw = random.Random(seed)
    gradients = [draw.choice([0, 1, 8, 50]) * MIB if index % 2 else 4 * MIB for index in range(layers)]
    seconds = [
        [(2 + size) * rate for size in SIZES] for rate in (draw.uniform(1e-4, 3e-3) for _ in gradients)
    ]
    amounts = [[size * rate for size in SIZES] for rate in (draw.randint(1, 4) * MIB for _ in gradients)]

    def scaled(table, factor):
        return [[type(value)(value * factor) for value in row] for row in table]

    def passes(precision, channels_last, checkpointing, time, saved):
        times = scaled(seconds, time), scaled(seconds, 2 * time)
        memory = (scaled(amounts, fraction) for fraction in (saved, 0.5, 0.02))
        return Passes(precision, channels_last, checkpointing, *times, *memory)

    def sharding(precision, stage, resting):
        amounts = (int(10 * MIB * factor) for factor in (resting, resting + 1, resting + 2))
        return Sharding(precision, stage, 10 * MIB, 0.002 * (1 + stage), 0.02 * (1 + stage), *amounts, 0)

    return Profile(
        job=JOB | {"gradient_clipping": clipping},
        gpus=2,
        device="cpu",
        device_bytes=8 * GIB,
        idle_bytes=700 * MIB,
        least_micro_batch=2,
        most_stages=sum(map(bool, gradients)),
        micro_batches=SIZES,
        input_bytes=12288,
        fetch_seconds=[1e-5 * size for size in SIZES],
        weights=[Weights(size, size, 2 * size, size * 1e-9, 2 * size, size * 1e-11) for size in gradients],
        passes=[
            passes("fp32", False, False, 1, 1),
            passes("fp32", True, False, 0.8, 1),
            passes("fp32", False, True, 1.3, 0.1),
            passes("bf16", False, False, 0.5, 0.5),
        ],
        transfers=[Transfer(1024, 1e-4, 1e-3), Transfer(64 * MIB, 0.05, 0.1)],
        shardings=[sharding("fp32", 0, 3), sharding("fp32", 2, 2), sharding("bf16", 0, 3.5)],
        overheads=[Overhead(False, 1e-3, 5e-3), Overhead(True, 2e-3, 5e-3)],
        precisions=["fp32", "bf16"],
    )
