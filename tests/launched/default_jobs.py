"""Two ranks that train jobs under their defaults, for test_default_jobs.py."""

import json
import os
import sys
import warnings
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import Mock, patch

from dsbatch.train.joining import joined

folder, results = Path(sys.argv[-1]), {}

with joined():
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
    from tests.launched.reference import make_exact

    make_exact()
    warnings.simplefilter("ignore")
    take_steps, build_engine = training.take_steps, training.build_engine
    NORMALISED = {"model": f"{TOYS}:normalised", "dataset": f"{TOYS}:of_2048", "monitor": {}}

    def train(name, *patches, after_step=lambda *_: None, most_micro_batch=None, **section):
        engines = []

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
                results[name] = str(error)
        for built in engines:
            stop_engine(built.engine)
        world().barrier()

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

    for name in ("groups", "older"):
        train(name, after_step=resizing, max_steps=3, micro_batch=4, **NORMALISED)
        if name == "older":
            as_an_older_release_wrote(name)
        train(name, after_step=resizing, max_steps=6, micro_batch=16, **NORMALISED)
    train("restarted", most_micro_batch=4, max_steps=3, **NORMALISED)

    hungry = NORMALISED | {"model": f"{TOYS}:hungry", "micro_batch": 16, "max_steps": 8}
    train("ample", **hungry | {"max_steps": 2})
    peak = max(steps_of(folder / "ample")[-1]["peak_bytes"])
    schedule = [[0, 2 * peak], [2, peak - 300 * 2**20], [6, 2 * peak]]
    train("tight", **hungry | {"monitor": {"memory_budget": schedule}})
    train("too tight", **hungry | {"monitor": {"memory_budget": [[0, 2 * peak], [2, peak - 720 * 2**20]]}})

    train("by the clock", patch.object(saving, "DEFAULT_SECONDS", 0), max_steps=3)
    train("never", max_steps=2, checkpoint_every=False)
    write = checkpoint.save_tensors
    full = patch.object(
        checkpoint, "save_tensors", lambda *given: fail(OSError(28, "No space"))() or write(*given)
    )
    train("full disk", full, max_steps=2)

    def stopping(monitor, _):
        monitor.request_stop()

    train("stale", after_step=stopping, max_steps=4)
    for steps in (4, 6):
        train("stale", max_steps=steps, checkpoint_every=False)
    no_checkpoint = patch.object(checkpoint, "EngineState", Mock(side_effect=DsbatchError("It is on NVMe.")))
    train("weights only", no_checkpoint, after_step=stopping, max_steps=4)

    train("other data", max_steps=2, dataset=f"{TOYS}:changeable")
    changed = patch.dict(os.environ, TOY_DATA_HAS_CHANGED="1")
    train("other data", changed, max_steps=4, dataset=f"{TOYS}:changeable")

    def moving(monitor, step):
        if step == 0:
            monitor.hooks[-1].move(
                monitor.steps_done, CutMove([3], monitor.sizes.micro_batch, "moved by the test")
            )

    odd = {"model": f"{TOYS}:with_odd_buffers", "max_steps": 2}
    movable = odd | {"stages": 2, "cuts": [2], "monitor": {"move_cuts": True}}
    train("odd buffers", after_step=moving, **movable)
    train("odd buffers", **odd | {"max_steps": 4})
    out_of_memory = torch.OutOfMemoryError("CUDA out of memory.")
    no_room = patch.object(repartition.Outgoing, "__init__", fail(out_of_memory))
    train(
        "no room to move", no_room, after_step=moving, **movable | {"max_steps": 4, "model": f"{TOYS}:small"}
    )

    if world().rank == 0:
        torch.save(results, folder / "results.pt")
