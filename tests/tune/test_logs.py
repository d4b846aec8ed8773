from statistics import harmonic_mean

import pytest

from dsbatch.batch import MAX_SIZE, Sizes
from dsbatch.errors import UnreadableError
from dsbatch.job_files.layout import Layout
from dsbatch.records.candidates import Candidate, candidates_of
from dsbatch.tune.command import Command
from dsbatch.tune.logs import READERS, Metric
from dsbatch.tune.running import run_trial
from dsbatch.tune.targets.base import Request
from dsbatch.tune.varying import space_of, target_of
from dsbatch.units import MIB

SIZES = Sizes(8, 4, 2)


def read(name, lines):
    reader = Metric.parse(name, maximize=name not in READERS, minimize=False).reader(SIZES)
    for line in lines:
        reader.read(line)
    return reader


def megatron(step, ms, total=64):
    return (
        f" [2026-01-05 10:00:00.123456] iteration {step:8}/   90000 | consumed samples: {step * total:12} | "
        f"elapsed time per iteration (ms): {ms:.1f} | global batch size: "
        f"{total:5} | samples per second: 0.005 |"
    )


@pytest.mark.parametrize("resumed_at", [0, 5000])
def test_megatron_gives_the_harmonic_mean_of_iterations_11_to_100(resumed_at):
    times = [100 + step * 37 % 300 for step in range(130)]
    lines = [megatron(resumed_at + step, ms) for step, ms in enumerate(times, 1)]
    assert not read("megatron", lines[:99]).has_enough and read("megatron", lines[:100]).has_enough
    expected = harmonic_mean(64_000 / ms for ms in times[10:100])
    assert read("megatron", lines).reading().samples_per_second == pytest.approx(expected)


def test_a_trainers_trial_drops_its_warm_up_and_ends():
    lines = [f"12%|#| dsbatch: step {step} took {9 if step < 3 else 0.5} s" for step in range(1, 21)]
    assert not read("trainer", lines[:-1]).has_enough and read("trainer", lines).has_enough
    assert read("trainer", [*lines, "{'train_runtime': 27}"]).reading() == (0.5, 128)


def test_a_line_whose_mean_holds_the_warm_up_is_left_out():
    lines = [megatron(1, 9000), megatron(100, 900), megatron(200, 500)]
    assert not read("megatron", lines[:2]).has_enough
    assert read("megatron", lines).has_enough and read("megatron", lines).reading().metric == 128


@pytest.mark.parametrize(
    ("name", "lines", "reading"),
    [
        ("trainer", ["{'train_runtime': 120.5, 'train_samples_per_second': 42.489}"], (120.5, 42.489)),
        ("trainer", ["{'train_runtime': '1.205e+04', 'train_samples_per_second': '42.49'}"], (12050, 42.49)),
        ("trainer", ["  train_runtime      = 1:02:00.50", "  eval_samples_per_second = 9"], (3720.5, None)),
        (
            "deepspeed",
            [f"steps: {n} loss: 2.2 iter time (s): {64 / n:.3f} samples/sec: {n}" for n in (10, 20)],
            (20, 20),
        ),
        ("deepspeed", ["global_step=10, RunningAvgSamplesPerSec=850.1, CurrSamplesPerSec=9"], (850.1, 850.1)),
        (
            "mmengine",
            [
                "INFO - Epoch(train)  [1][ 50/391]  lr: 1.0e-02  time: 0.9000  data_time: 0.0056",
                "INFO - Epoch(train)  [1][100/391]  lr: 1.0e-02  time: 0.2500  data_time: 0.0056",
                "INFO - Epoch(val)  [1][150/391]  time: 0.0100  data_time: 0.0056",
            ],
            (0.25, 64),
        ),
        ("mmengine", ["Iter(train) [ 10/720]  eta: 0:31:00  time: 2.0000  data_time: 0.0070"], (2, 8)),
        (r"speed (\S+)", ["speed 3", "speed nan", "speed 1,024.5/s", "speed info"], (1024.5, None)),
        (r"loss=(\S+)", ["loss=-2e-3,"], (-0.002, None)),
        (r"loss=(\S+)", ["loss=0.0e-999"], (0, None)),
        (r"flops=(\S+)", ["flops=1e+025"], (1e25, None)),
        (
            "deepspeed",
            [f"global_step={n}, RunningAvgSamplesPerSec={rate}" for n, rate in ((1, "-inf"), (3, 8))],
            (8, 8),
        ),
    ],
)
def test_a_figure(name, lines, reading):
    reader = read(name, lines)
    assert reader.reading() == pytest.approx(reading) and not reader.other_sizes


@pytest.mark.parametrize(
    ("name", "line", "said"),
    [
        ("megatron", megatron(1, 10, total=32), "global batch 32, not 64"),
        (
            "deepspeed",
            "epoch=0/micro_step=10/global_step=10, RunningAvgSamplesPerSec=8",
            "accumulation 1, not 4",
        ),
        (
            "deepspeed",
            "steps: 10 loss: 2.2 iter time (s): 0.300 samples/sec: 853.333",
            "global batch 256, not 64",
        ),
        (
            "trainer",
            "  Total train batch size (w. parallel, distributed & accumulation) = 1,024",
            "batch 1024",
        ),
        ("mmengine", "train_dataloader = dict(batch_size=2)", "micro-batch 2, not 8"),
    ],
)
def test_other_sizes_than_those_asked_for(name, line, said):
    assert said in read(name, [line]).other_sizes


FIGURES = [
    (r"speed (\S+)", "speed 3\nspeed #"),
    ("trainer", "{'train_runtime': #, 'train_samples_per_second': 4}"),
    ("trainer", "{'train_runtime': 4, 'train_samples_per_second': #}"),
    ("trainer", "train_runtime = 0:00:#"),
    ("deepspeed", "steps: 10 loss: 2.2 iter time (s): 0.000 samples/sec: #"),
    ("deepspeed", "global_step=10, RunningAvgSamplesPerSec=#, CurrSamplesPerSec=9"),
    ("deepspeed", "global_step=10, RunningAvgSamplesPerSec=8, MaxMemAllocated=#GB"),
    ("megatron", "iteration 1/9 | elapsed time per iteration (ms): # |"),
    ("megatron", f"{megatron(1, 10)}\n[Rank 0] (after 1 iterations) memory (MB) | max reserved: #"),
    ("mmengine", "Iter(train) [1/9]  time: #  memory: 12"),
    ("mmengine", "Iter(train) [1/9]  time: 1.0  memory: #"),
]


@pytest.mark.parametrize(("name", "log"), FIGURES)
@pytest.mark.parametrize(
    "number", ["1e999", "-1e999", "nan", "NaN", "inf", "-inf", "1e300", "1e60", "1e-320", "1e-999", "7" * 400]
)
def test_a_figure_that_cannot_be_recorded_is_named(name, log, number):
    reader = read(name, log.replace("#", number).splitlines())
    assert reader.reading() is None and not reader.other_sizes
    assert number[:20] in reader.missing


@pytest.mark.parametrize(("name", "log"), FIGURES)
@pytest.mark.parametrize("number", ["1e50", "1e-50", "1e46", "1e-46", "0"])
def test_every_accepted_figure_can_be_read_back(name, log, number, tmp_path):
    reader = read(name, log.replace("#", number).splitlines())
    metric, rate = reader.reading() or (None, None)
    trial = Candidate(
        stages=1,
        micro_batch=1,
        global_batch=MAX_SIZE,
        metric=metric,
        score=rate and rate * MAX_SIZE,
        seconds_per_step=rate and MAX_SIZE / rate,
        logged_peak_bytes=list(reader.peak_bytes.values()),
    )
    assert candidates_of([trial.as_dict()], tmp_path) == [trial]


def test_an_iteration_number_too_large_for_a_float_is_ignored():
    lines = [megatron(step, 500) for step in (20, 40, 10**400)]
    assert read("megatron", lines).reading().metric == 128


def test_a_trial_fails_on_a_figure_that_cannot_be_recorded(tmp_path):
    with (tmp_path / "lock").open("w") as lock:
        outcome = run_trial(
            ["echo", "speed 1e999"],
            {"DS_ACCELERATOR": "cpu"},
            tmp_path / "log.txt",
            read(r"speed (\S+)", []),
            None,
            lock.fileno(),
            1,
        )
    assert outcome.reading is None and "the figure 1e999" in outcome.error


@pytest.mark.parametrize("number", ["1e999", "-1e999", "1e300", "1e-320", "7" * 400, "7" * 5000])
def test_a_varied_value_that_cannot_be_recorded_is_refused(write, number):
    target = target_of(Request(str(write({"train_batch_size": 8})), Layout(1), Command(("run", "{config}"))))
    with pytest.raises(UnreadableError, match=f"--vary a.b={number[:20]}"):
        space_of(target, [f"a.b=1,{number}"], None)


def test_memory():
    lines = [
        f"[Rank {n}] (after 1 iterations) memory (MB) | reserved: 1 | max reserved: {n}0.00" for n in (1, 8)
    ]
    assert read("megatron", lines).peak_bytes == {1: 10 * MIB, 8: 80 * MIB}
    assert read("mmengine", ["Iter(train) [1/9]  time: 1.0  memory: 12  loss: 2"]).peak_bytes == {0: 12 * MIB}


@pytest.mark.parametrize(
    ("name", "cause"), [("megatorn", '"megatron"'), ("(", "regular"), ("(a)", "--maximize")]
)
def test_a_metric_that_cannot_be_used(name, cause):
    with pytest.raises(UnreadableError, match=cause):
        Metric.parse(name, maximize=False, minimize=False)
