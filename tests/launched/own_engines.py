"""Ranks that use `dsbatch.attach` as a user's script does. Rank 0 saves what each case gave."""

import subprocess
import sys
import time
from functools import partial

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.data import DataLoader, default_collate

import dsbatch
from dsbatch.device.meter import POLL_SECONDS
from dsbatch.integrations.deepspeed.accelerator import world
from dsbatch.train.setup import JobEngine
from dsbatch.train.timed_steps import timed_steps
from tests.launched import mishaps, toys
from tests.launched.engines import FOLDER, RANK, RANKS, ZERO, refusal, run, start, talker


def resized(kind):
    resizes = {1: {"micro_batch": 1}, 3: {"micro_batch": 8}, 6: {"micro_batch": 2}, 8: {"global_batch": 32}}
    engine, monitor = talker(kind, num_workers=2 * (ZERO[kind]["stage"] % 2))
    with monitor:  # PyTorch waits seconds for each worker that is left to the garbage collector.
        return run(engine, monitor, 12, resizes)


def elastic(kind, lr_scaling):
    options = {"mode": "elastic", "global_batch": (8, 64), "lr_scaling": lr_scaling, "memory_budget": "90%"}
    csv = {"csv_monitor": {"enabled": True, "output_path": str(FOLDER), "job_name": lr_scaling}}
    engine, monitor = talker(kind, config=csv, **options)
    return run(engine, monitor, 7, {1: {"global_batch": 8}, 4: {"global_batch": 64}})


def searching():
    options = {"mode": "elastic", "global_batch": (8, 32), "memory_budget": "90%"}
    engine, monitor = talker("zero 0", **options)
    return run(engine, monitor, 40) | {"summary": monitor.summary()}


def resumed():
    engine, monitor = talker("zero 2", 1, output_dir=FOLDER / "resumed")
    steps = run(engine, monitor, 3)["steps"]
    engine.save_checkpoint(FOLDER / "saved", client_state={"monitor": monitor.state_dict()})
    run(engine, monitor, 2)
    engine, monitor = talker("zero 2", 8, output_dir=FOLDER / "resumed")
    monitor.load_state_dict(engine.load_checkpoint(FOLDER / "saved")[1]["monitor"])
    result = run(engine, monitor, 4)
    return result | {"steps": steps + result["steps"]}


def recovered(kind, rank, phase, step, varies):
    """The run in which `rank` fails in that step, and one that was resized by hand instead."""
    outcomes = []
    for fails in (True, False):
        torch.manual_seed(0)
        hogs = [toys.Hog() for _ in range(3)]
        layers = [nn.Flatten(), nn.Linear(192, 8), hogs[0], nn.BatchNorm1d(8)]
        layers += [nn.Dropout(), nn.Linear(8, 8), hogs[1], nn.BatchNorm1d(8)]
        layers += [nn.Linear(8, 8), nn.Dropout(), hogs[2], nn.Linear(8, 10)]
        engine, loss_fn = start(kind, layers, nn.functional.cross_entropy)
        dataset = list(toys.of_97()[0]) if varies else toys.of_97()[0]
        monitor = dsbatch.attach(engine, dataset, loss_fn=loss_fn, memory_budget="90%", batch_norm_group=2)
        monitor.resize(micro_batch=4)
        run(engine, monitor, step)
        for hog in hogs if fails and rank == RANK else ():
            hog.fail(phase, after=bool(step))
        outcomes.append(run(engine, monitor, 1, {} if fails else {step: {"micro_batch": 2}}))
    return outcomes


def hopeless(kind):
    hog = toys.Hog(fits=0)
    engine, loss_fn = start(
        kind, [nn.Flatten(), nn.Linear(192, 8), hog, nn.Linear(8, 10)], nn.CrossEntropyLoss()
    )
    hog.fail("forward" if RANK == 1 else None)
    return refusal(
        lambda: run(engine, dsbatch.attach(engine, toys.of_97()[0], loss_fn=loss_fn, memory_budget="90%"), 1)
    )


def pressed():
    engine, monitor = talker("zero 0", memory_budget="100%")
    taker = "import sys, torch; held = torch.ones(2**30, device=sys.argv[1]); print(flush=True); input()"
    if engine.device.type == "cpu":
        taker = "held = b'x' * 2**32; print(flush=True); input()"
    if RANK == 0:
        other = subprocess.Popen([sys.executable, "-c", taker, str(engine.device)], stdin=-1, stdout=-1)
        other.stdout.readline()
    world().barrier()
    time.sleep(POLL_SECONDS)
    steps = run(engine, monitor, 2)["steps"]
    if RANK == 0:
        other.communicate(b"\n")
    world().barrier()
    time.sleep(POLL_SECONDS)
    return steps + run(engine, monitor, 2)["steps"]


def gathered_weights(budget):
    """How many of ZeRO 3's gathered weights are still in memory at the end of the first forward pass."""
    convolutions, gathered, alive = [nn.Conv2d(3, 3, 3, padding=1) for _ in range(8)], [], []

    def loss(output, target):
        alive.append(sum(not storage.expired() for storage in gathered))
        return nn.functional.cross_entropy(output, target)

    engine, loss_fn = start("zero 3", [*convolutions, nn.Flatten(), nn.Linear(192, 10)], loss)
    for layer in convolutions:  # After DeepSpeed's own hook, which gathers.
        layer.register_forward_pre_hook(
            lambda layer, _: gathered.append(StorageWeakRef(layer.weight.untyped_storage()))
        )
    run(engine, dsbatch.attach(engine, toys.of_97()[0], loss_fn=loss_fn, memory_budget=budget), 1)
    return alive[0]


def overflowing(kind):
    """fp16 from a loss scale that is too high."""
    type(get_accelerator()).is_fp16_supported = lambda _: True  # torch can on any CPU, if slowly.
    fp16 = {"enabled": True, "initial_scale_power": 22, "hysteresis": 1}

    def started():
        return start(
            kind, [nn.Flatten(), nn.Linear(192, 8), nn.Linear(8, 10)], nn.CrossEntropyLoss(), fp16=fp16
        )

    engine, loss_fn = started()
    monitor = dsbatch.attach(engine, toys.of_97()[0], loss_fn=loss_fn, memory_budget="90%")
    steps, skipped = run(engine, monitor, 14)["steps"], engine.skipped_steps
    timed = timed_steps(JobEngine(*started(), []), toys.of_97()[0], dsbatch.Sizes(4, 2, 2), 2, 1)
    return {"steps": steps, "skipped": skipped, "timed": list(map(vars, timed))}


def evaluated_between_steps():
    """The user's evaluation announces other shapes, which the next step must not take for its own."""
    outcomes = []
    for evaluates in (True, False):
        torch.manual_seed(0)
        engine, _ = start("pipeline", list(toys.small()), nn.functional.cross_entropy)
        monitor = dsbatch.attach(engine, toys.of_2048()[0], memory_budget="90%")
        monitor.resize(micro_batch=4)
        run(engine, monitor, 2)
        if evaluates:
            engine.reset_activation_shape()
            engine.eval_batch(iter([default_collate(list(toys.of_97()[1])[:7])]), num_micro_batches=1)
        outcomes.append(run(engine, monitor, 2)["weights"])
    return outcomes


def refused():
    engine, monitor = talker("zero 0")
    attach = partial(dsbatch.attach, engine, loss_fn=print)
    found = {
        "no dataset": refusal(lambda: attach(3)),
        "loader": refusal(lambda: attach(DataLoader([1], batch_sampler=[[0]]))),
        "no engine": refusal(lambda: dsbatch.attach(engine.module, [1])),
        "no range": refusal(lambda: attach([1], mode="elastic")),
        "odd range": refusal(lambda: attach([1], mode="elastic", global_batch=(7, 7))),
        "size": refusal(lambda: monitor.resize(micro_batch=3)),
        "other data": refusal(lambda: attach([1]).load_state_dict(monitor.state_dict())),
    }
    engine.zenflow = True
    found["zenflow"] = refusal(lambda: attach([1]))
    del engine.micro_steps
    return found | {"internals": refusal(lambda: attach([1]))}


PIPELINES = [kind for kind in ZERO if "pipeline" in kind]
results = {"version": deepspeed.__version__}
if RANKS == 2:
    results |= {("resized", kind): resized(kind) for kind in ZERO}
    results |= {
        ("elastic", rule): elastic(kind, rule) for kind, rule in (("pipeline", "sqrt"), ("zero 3", "linear"))
    }
    results |= {("hopeless", kind): hopeless(kind) for kind in ("pipeline", "zero 1")}
    results |= {"searching": searching(), "resumed": resumed(), "pressed": pressed(), "refused": refused()}
    results |= {("gathered", budget): gathered_weights(budget) for budget in (None, "90%")}
    results["overflowing", "zero 2"] = overflowing("zero 2")
    results["overflowing", "zero 0"] = refusal(lambda: overflowing("zero 0"))
    results["evaluated"] = evaluated_between_steps()
    results |= mishaps.results()
for kind in ("zero 0", "zero 1") if RANKS == 2 else PIPELINES:
    for rank in range(RANKS):
        for phase, step in (("forward", 2 * ZERO[kind]["stage"]), ("backward", 2)):
            case = kind, rank, phase, step, (rank + (phase == "forward")) % 2
            results[("recovered", *case)] = recovered(*case)
if RANKS == 3:
    results["resized", "three stages"] = resized("pipeline")
if RANK == 0:
    torch.save(results, FOLDER / f"results-{RANKS}.pt")
world().barrier()
