import json

import pytest

from dsbatch.errors import DsbatchError
from dsbatch.job_files.layout import Layout
from dsbatch.job_files.syntax.reading import script_templates
from dsbatch.tune.command import Command
from dsbatch.tune.space import Point
from dsbatch.tune.targets.base import Request
from dsbatch.tune.varying import setup_of, space_of, target_of

G, M, A = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"


def opened(path, command="run {config}", *varied, gpus=2):
    target = target_of(Request(str(path), Layout(gpus), Command(tuple(command.split()))))
    space = space_of(target, varied, None)
    valid = {point for point in map(space.accepted, space.points()) if point}
    return space, valid, lambda point: setup_of(target, space.axes, point)


def test_a_copy_differs_in_the_varied_values_alone(write):
    text = f'{{\r\n  // ours\r\n  "{G}": 16,\r\n  "{M}": 4\r\n}}'
    space, valid, setup = opened(write(text), "run {config}", "zero-stage=0,2", "overlap", "a.b=x")
    assert setup(space.own).content == text.encode()
    assert len(valid) == 4 * 3 * 2  # Without ZeRO there is nothing to overlap.
    made = setup(Point(8, 16, (("a.b", "x"), ("zero_optimization.stage", 2)))).content.decode()
    assert made.replace('"a": {"b": "x"},\r\n  ', "").replace(
        '"zero_optimization": {"stage": 2},\r\n  ', ""
    ) == text.replace("4", "8")


def test_zero_2_is_not_offered_on_a_pipeline(write):
    _, valid, _ = opened(write({G: 2, M: 2, "pipeline": {"stages": 2}}), "run {config}", "zero_stage")
    assert {point.settings for point in valid} == {(), (("zero_optimization.stage", 1),)}


@pytest.mark.parametrize(
    ("flags", "own", "expected"),
    [
        ("", (8, 16), "--per_device_train_batch_size 2 --gradient_accumulation_steps 4"),
        (
            "--per-device-train-batch-size=1 --gradient_accumulation_steps 8 -x",
            (1, 16),
            "size=2 --gradient_accumulation_steps 4 -x",
        ),
    ],
)
def test_case_7_the_sizes_go_through_the_trainers_flags_too(write, flags, own, expected):
    space, _, setup = opened(write({G: "auto", M: "auto", A: "auto"}), f"run --deepspeed {{config}} {flags}")
    made = setup(Point(2, 16))
    assert space.own == Point(*own) and " ".join(made.command.words).endswith(expected)
    assert json.loads(made.content) == {G: "auto", M: "auto", A: "auto"}


@pytest.mark.parametrize(
    ("more", "launcher"),
    [
        ({"tensor_parallel": {"autotp_size": 4}}, "run"),
        ({}, "accelerate launch --parallelism_config_sp_size 4"),
        ({}, "accelerate launch --config_file FOLDER/launch.yaml"),
    ],
)
@pytest.mark.parametrize("total", ["auto", 8 * 2 * 4])
def test_ranks_that_share_a_batch_count_as_in_the_trainer(write, tmp_path, more, launcher, total):
    """The Trainer logs a global batch for two groups of four ranks, and checks the file's for all eight."""
    write("parallelism_config:\n  parallelism_config_sp_size: 4\n", "launch.yaml")
    command = (
        f"{launcher.replace('FOLDER', str(tmp_path))} --deepspeed {{config}} --per_device_train_batch_size 2"
    )
    space, _, setup = opened(write({G: total, M: "auto", A: 4} | more), command, gpus=8)
    made = setup(Point(8, 32))
    assert space.own == Point(2, 2 * 2 * 4) and (made.sizes.accumulation, made.sizes.data_parallel) == (2, 2)
    assert json.loads(made.content) == {G: total if total == "auto" else 8 * 8 * 2, M: "auto", A: 2} | more


@pytest.mark.parametrize(
    ("strategy", "more"),
    [
        (f"{A}=4", ""),
        (f"config=dict({A}=4, {G}=16)", f" strategy.config.{G}=32"),
        ("config='FOLDER/job.json'", ""),
    ],
)
def test_mmengines_deepspeed_strategy_has_the_accumulation(write, tmp_path, strategy, more):
    write({A: 4})
    text = f"train_dataloader = dict(batch_size=2)\nstrategy = dict(type='DeepSpeedStrategy', {strategy})"
    space, _, setup = opened(write(text.replace("FOLDER", str(tmp_path)), "config.py"))
    assert space.own == Point(2, 16)
    options = " ".join(setup(Point(8, 32)).command.words[3:])
    assert options == f"train_dataloader.batch_size=8 strategy.{A}=2{more}"


def test_megatrons_space_keeps_to_its_rules():
    path = script_templates()["megatron-gpt"]
    _, valid, setup = opened(path, "bash {config}", "tp=1,3,4", "overlap", "micro_batch=64", gpus=None)
    assert len(valid) == 2 * 3  # TP 2 and 4, and no parameter overlap without the other.
    assert b"TP=4" in setup(Point(64, 256, (("tensor-model-parallel-size", 4),))).content


def test_a_scripts_arguments_come_from_the_command(write):
    path = write("torchrun --nproc_per_node 2 a.py --micro-batch-size $1 --global-batch-size 8", "run.sh")
    command = Command(("bash", "{config}", "{micro_batch}"))
    target = target_of(Request(str(path), Layout(None), command, sizes={"micro_batch": 2}))
    assert target.setup(Point(4, 8), {}).content == path.read_bytes()


@pytest.mark.parametrize(
    ("command", "varied", "cause"),
    [
        ("run {micro-batch}", "zero_stage", "{micro_batch}"),
        ("run {config}", "seq_length", "Put {seq_length}"),
        ("run {config}", "zero_stgae", '"zero_stage"'),
        ("run {config}", "global_batch=0", "whole numbers"),
        ("run {config}", "a=1,,2", "key=a,b,c"),
    ],
)
def test_what_cannot_be_varied(write, command, varied, cause):
    with pytest.raises(DsbatchError, match=cause):
        opened(write({G: 16}), command, varied)


def test_a_value_that_cannot_work_is_explained(write):
    target = target_of(Request(str(write({G: 16})), Layout(2), Command(("run",))))
    space_of(target, ["micro_batch=3,4", "global_batch=15,32"], None)
    assert [note.split(" is not valid")[0] for note in target.notes] == ["micro_batch 3", "global_batch 15"]


def test_accelerates_file_keeps_its_own_names(write):
    text = "deepspeed_config:\n  gradient_accumulation_steps: 2\n  zero_stage: 1\nnum_processes: 2\n"
    space, _, setup = opened(write(text, "a.yaml"), "run {config}", "zero_stage")
    made = setup(Point(16, 32).at(space.axes[0], 3))
    assert made.content.decode() == text.replace("stage: 1", "stage: 3").replace("steps: 2", "steps: 1")


@pytest.mark.parametrize(
    ("enabled", "flags", "stages"),
    [(True, "", {1, 2, 3}), ("auto", "--fp16", {1, 2, 3}), ("auto", "--fp16 False", {0, 1, 2, 3})],
)
def test_fp16_is_not_offered_at_zero_0(write, enabled, flags, stages):
    file = write({G: 16, M: 8, "fp16": {"enabled": enabled}, "zero_optimization": {"stage": 2}})
    space, valid, _ = opened(file, f"run {{config}} {flags}", "zero_stage")
    assert {point.value(space.axes[0]) for point in valid} == stages


def test_a_users_own_fp16_at_zero_0_is_tuned_with_a_warning(write):
    file = write({G: 16, M: 8, "fp16": {"enabled": True}})
    target = target_of(Request(str(file), Layout(2), Command(("run",))))
    assert space_of(target, [], None).accepted(Point(4, 16)) and "barely learns" in target.notes[0]
