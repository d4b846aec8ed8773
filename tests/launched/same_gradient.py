"""Ranks that train drawn jobs with the unmodified Trainer and with the monitor: `FOLDER COUNT SEED`."""

import sys
from functools import partial
from pathlib import Path

from dsbatch.train.joining import joined

folder, count, seed = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])

with joined():
    import torch
    import transformers

    from dsbatch.integrations.deepspeed.accelerator import world
    from tests.launched import awkward_jobs
    from tests.launched.trainer_runs import made, trained, weights_of

    class KeepsTheStart(transformers.TrainerCallback):
        def on_train_begin(self, *_, model, **__):
            self.weights = weights_of(model)

    def run(job, name, **settings):
        trainer = made(folder, partial(awkward_jobs.trainer_of, job), job.stage, name, {"bf16": job.bf16})
        trainer.add_callback(start := KeepsTheStart())
        result = trained(trainer, monitored=bool(settings), **settings)
        return result | {"start": start.weights, "tokens": sum(world().gather([trainer.tokens])[0])}

    results = [
        (run(job, "plain"), run(job, str(number), loss_kind=job.loss_kind))
        for number, job in enumerate(awkward_jobs.jobs_to_test(count, seed))
    ]
    if torch.distributed.get_rank() == 0:
        torch.save(results, folder / "results.pt")
