"""The cases of test_default_jobs.py, which train jobs under their defaults."""

import json
import os
import sys
import warnings
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest.mock import Mock, patch

import torch

from dsbatch.errors import DsbatchError
from dsbatch.integrations.deepspeed import repartition
from dsbatch.integrations.deepspeed.accelerator import world
from dsbatch.integrations.deepspeed.startup import stop_engine
from dsbatch.job_files.job import job_for
from dsbatch.job_files.syntax.document import Document
from dsbatch.records import checkpoints
from dsbatch.train import checkpoint, saving
from dsbatch.train import ranks as training
from dsbatch.train.cut_moves import CutMove
from tests.launched.harness import TOYS, job, steps_of

folder = Path(sys.argv[-1])
warnings.simplefilter("ignore")
take_steps, build_engine = training.take_steps, training.build_engine
NORMALISED = {"model": f"{TOYS}:normalised", "dataset": f"{TOYS}:of_2048", "monitor": {}}


def train(name, *patches, after_step=lambda *_: None, most_micro_batch=None, may_fail=False, **section):
    """Returns the message of the job's error, if it may have one."""
    engines, message = [], None

    def steps(monitor, count):
        for step in take_steps(monitor, count):
            yield step
            after_step(monitor, step.step)

    def build(*arguments):
        engines.append(build_engine(*arguments))
        return engines[-1]

    with ExitStack() as stack:
        for patched in (patch.multiple(training, take_steps=steps, build_engine=build), *patches):
            stack.enter_context(patched)
        try:
            checked = job_for(Document("job", "", job(folder / name, **section)), 2)
            training.train(checked, most_micro_batch=most_micro_batch)
        except DsbatchError as error:
            if not may_fail:
                raise
            message = str(error)
    for built in engines:
        stop_engine(built.engine)
    world().barrier()
    return message


def resizing(monitor, step):
    monitor.resize(micro_batch=16 if step % 2 else 8)


def as_an_older_release_wrote(name):
    if world().rank == 0:
        path = checkpoints.listed(folder / name)[0] / "checkpoint.json"
        manifest = json.loads(path.read_text())
        del manifest["data"], manifest["checksums"]["checkpoint.json"]
        del manifest["monitor"]["batch_norm_group"], manifest["job"]["dsbatch"]["batch_norm_group"]
        path.write_text(json.dumps(manifest))
    world().barrier()


def fail(error):
    def failing(*_):
        if world().rank:
            raise error

    return failing


def stopping(monitor, _):
    monitor.request_stop()


def moving(monitor, step):
    if step == 0:
        monitor.hooks[-1].move(1, CutMove([3], monitor.sizes.micro_batch, "moved by the test"))


def resumed(name):
    train(name, after_step=resizing, max_steps=3, micro_batch=4, **NORMALISED)
    if name == "older":
        as_an_older_release_wrote(name)
    train(name, after_step=resizing, max_steps=6, micro_batch=16, **NORMALISED)


def hungry(name, later_budgets):
    """`later_budgets` has the steps at which the budget changes, and the MiB that it then lacks."""
    section = NORMALISED | {"model": f"{TOYS}:hungry", "micro_batch": 16}
    train(f"{name} probe", max_steps=2, **section)
    peak = max(steps_of(folder / f"{name} probe")[-1]["peak_bytes"])
    later = [[step, peak - lack * 2**20 if lack else 2 * peak] for step, lack in later_budgets.items()]
    section["monitor"] = {"memory_budget": [[0, 2 * peak], *later]}
    return train(name, max_steps=8, may_fail=name == "too tight", **section)


def full_disk(name):
    write = checkpoint.save_tensors
    full = patch.object(
        checkpoint, "save_tensors", lambda *given: fail(OSError(28, "No space"))() or write(*given)
    )
    train(name, full, max_steps=2)


def stale(name):
    train(name, after_step=stopping, max_steps=4)
    train(name, max_steps=4, checkpoint_every=False)
    return train(name, max_steps=6, checkpoint_every=False, may_fail=True)


def weights_only(name):
    no_checkpoint = patch.object(checkpoint, "EngineState", Mock(side_effect=DsbatchError("It is on NVMe.")))
    return train(name, no_checkpoint, after_step=stopping, max_steps=4, may_fail=True)


def other_data(name):
    train(name, max_steps=2, dataset=f"{TOYS}:changeable")
    changed = patch.dict(os.environ, TOY_DATA_HAS_CHANGED="1")
    return train(name, changed, max_steps=4, dataset=f"{TOYS}:changeable", may_fail=True)


def odd_buffers(name):
    train(name, after_step=moving, model=f"{TOYS}:with_odd_buffers", max_steps=2, **MOVABLE)
    train(name, model=f"{TOYS}:with_odd_buffers", max_steps=4)


def no_room_to_move(name):
    out_of_memory = torch.OutOfMemoryError("CUDA out of memory.")
    no_room = patch.object(repartition.Outgoing, "__init__", fail(out_of_memory))
    train(name, no_room, after_step=moving, max_steps=4, **MOVABLE)


MOVABLE = {"stages": 2, "cuts": [2], "monitor": {"move_cuts": True}}
JOBS = {
    "groups": resumed,
    "older": resumed,
    "restarted": partial(train, most_micro_batch=4, max_steps=3, **NORMALISED),
    "tight": partial(hungry, later_budgets={2: 2400, 6: 0}),
    "too tight": partial(hungry, later_budgets={2: 5760}),
    "by the clock": lambda name: train(name, patch.object(saving, "DEFAULT_SECONDS", 0), max_steps=3),
    "at its end": partial(train, max_steps=2, **NORMALISED),
    "never": partial(train, max_steps=2, checkpoint_every=False),
    "full disk": full_disk,
    "stale": stale,
    "weights only": weights_only,
    "other data": other_data,
    "odd buffers": odd_buffers,
    "no room to move": no_room_to_move,
}
CASES = {name: partial(run, name) for name, run in JOBS.items()}
