"""The drawn jobs of test_same_gradient.py, each trained with the unmodified Trainer and with the monitor."""

import sys
from functools import partial
from pathlib import Path

import transformers

from dsbatch.integrations.deepspeed.accelerator import world
from tests.launched import awkward_jobs
from tests.launched.ranks.trainer_runs import made, trained, weights_of


class KeepsTheStart(transformers.TrainerCallback):
    def on_train_begin(self, *_, model, **__):
        self.weights = weights_of(model)


def run(job, name, **settings):
    trainer = made(
        Path(sys.argv[-1]), partial(awkward_jobs.trainer_of, job), job.stage, name, {"bf16": job.bf16}
    )
    trainer.add_callback(start := KeepsTheStart())
    result = trained(trainer, monitored=bool(settings), **settings)
    return result | {"start": start.weights, "tokens": sum(world().gather([trainer.tokens])[0])}


def compared(number):
    job = awkward_jobs.JOBS[number]
    return run(job, "plain"), run(job, str(number), loss_kind=job.loss_kind, speedups=job.speedups)


CASES = {number: partial(compared, number) for number in range(len(awkward_jobs.JOBS))}
