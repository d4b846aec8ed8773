"""The cases of test_attach.py in which a user's script does something that could spoil the weights."""

import multiprocessing
import warnings
from functools import partial
from itertools import count

import deepspeed
import torch
from deepspeed.runtime.sequence_parallel import parallel_state_sp
from deepspeed.utils import groups
from torch import nn
from torch.utils.data import Subset

import dsbatch
from dsbatch.data.sampling import epoch_order
from dsbatch.integrations.deepspeed.weights import collect_state, has_finite_weights
from dsbatch.monitor import interruptions
from tests.launched import toys, words
from tests.launched.ranks.engines import FOLDER, RANK, refusal, run, start, talker

GIVEN = {"collate_fn": words.collate, "weight_fn": words.count}
PLAIN = ["zero 0", "zero 1", "zero 2", "zero 3"]
OFFLOADED = {"offload_optimizer": {"device": "cpu"}}


class Mishap(Exception):
    pass


def fail(*_, **__):
    raise Mishap


def caught(work):
    try:
        work()
    except Mishap:
        return True
    raise AssertionError("nothing was raised")


def interrupted(kind, phase, budget, zero=()):
    """The third micro-batch of step 2 raises. The script catches that, and goes on."""
    layers, calls = words.layers(), count()
    engine, loss_fn = start(kind, layers, words.loss, 2, zero=zero)

    def trap(_, __, output):
        if next(calls) == 10:
            return fail() if phase == "forward" else output.register_hook(fail) and None

    layers[2].register_forward_hook(trap)
    monitor = dsbatch.attach(engine, words.sentences(), loss_fn=loss_fn, memory_budget=budget, **GIVEN)
    monitor.resize(micro_batch=2)
    steps = run(engine, monitor, 2)["steps"]
    caught(lambda: run(engine, monitor, 1))
    result = run(engine, monitor, 2)
    return result | {"steps": steps + result["steps"]}


def stuck(where):
    engine, monitor = talker("pipeline" if where == "pipeline" else "zero 0")
    if where == "update":
        engine.lr_scheduler.step = fail
    elif where == "pipeline":
        engine._INSTRUCTION_MAP = dict.fromkeys(engine._INSTRUCTION_MAP, fail)
    else:
        (engine.module.register_forward_hook if RANK else engine.module.register_forward_pre_hook)(fail)
        interruptions._WAIT_SECONDS = 0.2
    caught(lambda: run(engine, monitor, 1))
    return refusal(lambda: run(engine, monitor, 1))


def own_steps(engine, loss_fn, steps, first):
    """The user's own loop over these steps of the second epoch, with token weights."""
    data, size = words.sentences(), engine.train_micro_batch_size_per_gpu()
    order = epoch_order(words.SAMPLES, 0, 1)
    for step in range(first, first + steps):
        samples = [data[index] for index in order[16 * step :][:16]]
        batches = [words.collate(samples[start : start + size]) for start in range(0, 16, size)]
        for batch in batches[RANK::2]:
            factor = words.count(batch) * len(batches) / sum(map(words.count, batches))
            engine.backward(loss_fn(engine, [each.to(engine.device) for each in batch]) * factor)
            engine.step()


def handed_back(kind):
    """An epoch that ends in a short step, two own steps at the monitor's sizes, and two after `close`."""
    engine, loss_fn = start(kind, words.layers(), words.loss, 4)
    options = {"loss_fn": loss_fn, "memory_budget": "90%", "num_workers": 1}
    before = set(multiprocessing.active_children())
    with dsbatch.attach(engine, words.sentences(), **options, **GIVEN) as monitor:
        monitor.resize(micro_batch=2)
        steps = list(map(vars, monitor.epoch()))
        own_steps(engine, loss_fn, 2, 0)
    own_steps(engine, loss_fn, 2, 2)
    return {
        "steps": steps + steps[:4],
        "weights": collect_state(engine, engine.module.state_dict(keep_vars=True)),
        "after": [
            engine.global_steps,
            engine.train_micro_batch_size_per_gpu(),
            getattr(engine.optimizer, "overlap_comm", None),
        ],
        "workers": len(set(multiprocessing.active_children()) - before),
        "closed": refusal(lambda: list(monitor.epoch())),
    }


def pipeline_handed_back():
    def attributes():
        owners = [engine, *engine.module.parameters(), *engine.module.modules()]
        names = ["dynamic_shape", "_allocate_or_extend_buffers", "micro_batches", "micro_batch_size"]
        names += ["model_parallel", "forward"]
        return [[str(vars(owner).get(name)) for name in names] for owner in owners]

    engine, _ = start("pipeline", list(toys.normalised()), nn.CrossEntropyLoss())
    before = attributes()
    with dsbatch.attach(engine, list(toys.of_97()[0]), batch_norm_group=2, memory_budget="90%") as monitor:
        run(engine, monitor, 2, {1: {"micro_batch": 2}})
        during = attributes()
    batch = toys.of_97()[0][:4]
    return before, during, attributes(), float(engine.train_batch(iter([batch] * 4)))


def left_over():
    """The user's own loop has stopped in the middle of a step."""
    engine, loss_fn = start("zero 2", words.layers(), words.loss, 2)
    engine.backward(
        loss_fn(engine, [each.to(engine.device) for each in words.collate(words.sentences()[1:3])])
    )
    engine.step()
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        result = run(engine, dsbatch.attach(engine, words.sentences(), loss_fn=loss_fn, **GIVEN), 2)
    return result | {"warnings": [str(each.message) for each in said]}


def scheduled(how):
    engine, loss_fn = start(
        "zero 1", words.layers(), words.loss, schedule=words.schedule if how == "own" else None
    )
    scheduler = engine.lr_scheduler or words.schedule(engine.basic_optimizer)
    options = {"mode": "elastic", "global_batch": (8, 32)} if how == "elastic" else {}
    monitor = dsbatch.attach(
        engine, words.sentences(), loss_fn=loss_fn, scheduler=scheduler, **options, **GIVEN
    )
    return run(engine, monitor, 4, {1: {"global_batch": 8}})


def disagreeing():
    engine, monitor = talker("zero 0")
    attach, data = partial(dsbatch.attach, engine, loss_fn=print), words.sentences()
    cases = {
        "seed is 42 on rank 0, but 43 on rank 1": lambda: attach(data, seed=42 + RANK),
        "shuffle is": lambda: attach(data, shuffle=not RANK),
        "length is 69 on rank 0, but 68": lambda: attach(data[RANK:]),
        "other samples on rank 1": lambda: attach(data[RANK:68:2]),
        "another Subset": lambda: attach(Subset(data, range(RANK, 68, 2))),
        "90% on rank 0, but 80%": lambda: attach(data, memory_budget=f"{90 - 10 * RANK}%"),
        "weight_fn is": lambda: attach(data, weight_fn=RANK and len),
        "global_batch is": lambda: attach(data, mode="elastic", global_batch=(8, 16 + 16 * RANK)),
        "micro_batch is 1 on": lambda: monitor.resize(micro_batch=1 + RANK),
        "saved position is": lambda: monitor.load_state_dict(monitor.state_dict() | {"position": RANK}),
        "ReduceLROnPlateau": lambda: attach(
            data, scheduler=torch.optim.lr_scheduler.ReduceLROnPlateau(engine.basic_optimizer)
        ),
    }
    return {words: refusal(work) for words, work in cases.items()}


def ulysses():
    parallel_state_sp.initialize_sequence_parallel(2)
    model = nn.Linear(2, 2)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "sequence_parallel_size": 2,
        "zero_optimization": {"stage": 1},
    }
    engine = deepspeed.initialize(
        model=model, optimizer=torch.optim.Adam(model.parameters()), config=config, mpu=parallel_state_sp
    )[0]
    found = refusal(lambda: dsbatch.attach(engine, [1], loss_fn=print))
    groups.mpu = groups.mesh_device = None
    return found


def attached_twice():
    for steps in (3, 2):
        engine, monitor = talker("zero 3", output_dir=FOLDER / "twice")
        run(engine, monitor, steps)
    return has_finite_weights(engine)


CASES = {
    "pipeline handed back": pipeline_handed_back,
    "left over": left_over,
    "disagreeing": disagreeing,
    "twice": attached_twice,
    "ulysses": ulysses,
    **{("stuck", where): partial(stuck, where) for where in ("update", "pipeline", "elsewhere")},
    **{("scheduled", how): partial(scheduled, how) for how in ("own", "other", "elastic")},
}
for kind in PLAIN:
    CASES["handed back", kind] = partial(handed_back, kind)
    CASES["interrupted", kind, "offloaded"] = partial(interrupted, kind, "backward", None, OFFLOADED)
    CASES["interrupted", kind, "under a budget"] = partial(interrupted, kind, "backward", "90%")
    for phase in ("forward", "backward"):
        CASES["interrupted", kind, phase] = partial(interrupted, kind, phase, None)
