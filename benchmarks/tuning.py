"""Launches until a search is within 5% of the best: `tune` against plain optuna TPE. Target: at most half.

`tune` first measures the whole space into DIR, on the examples' language model. Both searches then replay that.
"""

import argparse
import json
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import median

import optuna

from dsbatch.jobs.layout import Layout
from dsbatch.records import read_candidates
from dsbatch.tuning.command import Command
from dsbatch.tuning.search import Result, Search, SpentError
from dsbatch.tuning.space import Point, Space
from dsbatch.tuning.subjects.base import Request
from dsbatch.tuning.varying import space_of, subject_of

EXAMPLES = Path(__file__).parents[1] / "examples"
VARIED = ["micro_batch=1,2,4,8,16,32,64", "zero_stage", "overlap"]
MOST_LAUNCHES = 200
Table = dict[Point, Result]


def train(config: str) -> None:
    sys.path.insert(0, str(EXAMPLES))
    import deepspeed
    import torch
    from language_model import LONGEST, LanguageModel, next_byte_loss

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    model = LanguageModel()
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
    tokens = torch.randint(1, 256, (engine.train_micro_batch_size_per_gpu(), LONGEST), device=engine.device)
    while True:
        engine.backward(next_byte_loss(engine, tokens))
        engine.step()


def is_near_best(table: Table, point: Point) -> bool:
    return (table[point].score or 0) >= 0.95 * max(each.score or 0 for each in table.values())


def launches_of_tune(space: Space, table: Table, seed: int) -> int:
    launched = []

    def measure(point: Point) -> Result:
        launched.append(point)
        if is_near_best(table, point):
            raise SpentError
        return table[point]

    with suppress(SpentError):
        Search(space, measure, {}, seed).run(is_thorough=True)
    return len(launched)


def launches_of_optuna(space: Space, table: Table, seed: int) -> int:
    """It has the same start, and the accumulation is worked out for it."""
    sizes = space.micro_batches(space.own.global_batch)
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed))
    start = {axis.key: space.own.value(axis) for axis in space.axes}
    study.enqueue_trial(start | {"size": sizes.index(space.own.micro_batch)})
    for count in range(1, MOST_LAUNCHES):
        trial = study.ask()
        point = Point(sizes[trial.suggest_int("size", 0, len(sizes) - 1)], space.own.global_batch)
        for axis in space.axes:
            point = point.at(axis, trial.suggest_categorical(axis.key, axis.values))
        if is_near_best(table, point := space.accepted(point)):
            return count
        study.tell(trial, table[point].score or 0)
    return MOST_LAUNCHES


def compare(name: str, spaces: list[Space], table: Table, seeds: int) -> None:
    ours, theirs = (
        median(launches(space, table, seed) for space in spaces for seed in range(seeds))
        for launches in (launches_of_tune, launches_of_optuna)
    )
    near = sum(is_near_best(table, point) for point in table)
    print(
        f"{name}: {near} of {len(table)} are within 5%; tune {ours}, optuna {theirs}, "
        f"ratio {ours / theirs:.2f}"
    )


def main(directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    config = directory / "config.json"
    config.write_text(
        json.dumps(json.loads((EXAMPLES / "ds_config.json").read_text()) | {"train_batch_size": 128})
    )
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2"]
    command += [str(Path(__file__).absolute()), "--train", "{config}"]
    options = ["--gpus=2", "--trials=100", "--iterations=10", *(f"--vary={each}" for each in VARIED)]
    tune = [sys.executable, "-m", "dsbatch", "tune", config, "-o", directory, *options, "--", *command]
    subprocess.run(tune, check=True, stdout=subprocess.DEVNULL)

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    space = space_of(subject_of(Request(str(config), Layout(2), Command(tuple(command)))), VARIED, None)
    trials = read_candidates(directory)[0]
    peaks = [each.highest_peak_bytes for each in trials if each.peak_bytes]
    for name, budget in (("all fit", max(peaks)), ("half fit", median(peaks))):
        table = {
            Point(each.micro_batch, each.global_batch, tuple(sorted(each.options.items()))): (
                Result(None, True) if max(each.peak_bytes or [0]) > budget else Result(each.score)
            )
            for each in trials
        }
        compare(f"{name}, from the example's config", [space], table, 21)
        compare(f"{name}, from every start", [replace(space, own=point) for point in table], table, 3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path("runs/tuning"), metavar="DIR")
    parser.add_argument("--train", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    train(arguments.train) if arguments.train else main(arguments.output)
