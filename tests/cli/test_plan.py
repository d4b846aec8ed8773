import json
import os
import sys
from functools import reduce
from operator import getitem

import pytest

from dsbatch.cost_model.profile import CalibrationRun, read_profile, write_profile
from dsbatch.errors import UnreadableError
from dsbatch.job_files.job import job_for, read_job
from dsbatch.units import MIB
from tests.cost_model.profiles import made_up


@pytest.fixture
def plan(cli, tmp_path):
    write_profile(tmp_path / "profile.json", made_up())
    return lambda *flags, **options: cli("plan", "--profile", "profile.json", *flags, **options)


def test_a_saved_profile_answers_without_torch(plan, tmp_path):
    flags = "--gpus", 2, "--micro-batches", "4,7,32", "--global-batches", "64,128", "-o", "out", "--json"
    result = plan(*flags, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert "numpy" in result.stderr and "torch" not in result.stderr.replace(sys.prefix, "")
    answer = json.loads(result.stdout)
    plain = [each for each in answer["candidates"] if not each["options"]]
    assert (
        len({(each["stages"], each["micro_batch"], each["global_batch"]) for each in plain})
        == len(plain)
        == 12
    )
    assert all(("error" in each) == (each["micro_batch"] == 7) for each in plain)
    assert not any(each["measured"] or each["extrapolated"] for each in answer["candidates"])
    assert "bf16" not in result.stdout

    fastest, best = answer["fastest"], job_for(read_job(str(tmp_path / "out/best.json")), 2)
    assert fastest["options"] == {"dsbatch.channels_last": True} and best.channels_last
    assert (best.stages, best.sizes.micro_batch) == (fastest["stages"], fastest["micro_batch"])
    assert json.loads((tmp_path / "out/candidates.json").read_text())["candidates"] == answer["candidates"]
    again = plan(*flags)
    assert again.returncode == 1 and "--overwrite" in again.stderr


def test_bf16_comes_only_when_allowed(plan, tmp_path):
    plan("--gpus", 2, "--precisions", "fp32,bf16", "-o", "out")
    assert json.loads((tmp_path / "out/best.json").read_text())["bf16"] == {"enabled": True}
    assert "--precisions fp16" in plan("--gpus", 2, "--precisions", "fp16").stderr


def test_each_rank_keeps_to_its_own_budget(plan):
    def fastest(memory):
        flags = "--gpus", 2, "--stages", 2, "--micro-batches", 32, "--memory", memory, "--json"
        return json.loads(plan(*flags).stdout)["fastest"]

    free = fastest("8GiB")
    limit = free["peak_bytes"][0] - 20 * MIB
    tight = fastest(f"{limit},8GiB")
    assert tight["peak_bytes"][0] < limit
    assert tight["seconds_per_step"] > free["seconds_per_step"]


def test_checkpointing_is_chosen_where_nothing_else_fits(plan, tmp_path):
    flags = "--gpus", 1, "--micro-batches", 64
    plain = json.loads(plan(*flags, "--json").stdout)["candidates"][0]
    budget = f"{plain['peak_bytes'][0] // MIB - 100}MiB"
    plan(*flags, "--memory", budget, "-o", "out")
    section = json.loads((tmp_path / "out/best.json").read_text())["dsbatch"]
    assert section["activation_checkpointing"] and "cuts" not in section
    assert section["monitor"] == {"memory_budget": budget}

    none = plan(*flags, "--memory", "100MiB", "-o", "out", "--overwrite")
    assert none.returncode == 1 and "The leanest needs" in none.stdout
    assert not (tmp_path / "out/best.json").exists()


def test_more_ranks_than_were_measured_are_marked(plan, cli):
    result = plan("--gpus", 16, "-o", "out")
    assert "(extrapolated)" in result.stdout
    assert max(map(len, result.stdout.splitlines())) <= 80
    listed = json.loads(cli("report", "out", "--json").stdout)["candidates"]
    assert all(each["extrapolated"] and len(each["peak_bytes"]) == 16 for each in listed)


@pytest.mark.parametrize(
    ("flags", "exit_code", "message"),
    [
        (("--gpus", 2, "--memory", "1GiB,1GiB,1GiB"), 2, "3 sizes for 2 ranks"),
        (("--gpus", 2, "--memory", "lots"), 2, "not an amount"),
        (("--gpus", 2, "--precisions", "bf61"), 2, "bf16"),
        (("--gpus", 2, "--config", "demo"), 2, "either"),
        (("--gpus", 10**6), 2, "at most"),
        (("--gpus", 2, "--cuda-graphs"), 2, "Add --confirm"),
        (("--gpus", 7), 1, "does not divide"),
    ],
)
def test_what_cannot_be_planned(plan, flags, exit_code, message):
    result = plan(*flags)
    assert (result.returncode, message in result.stderr) == (exit_code, True), result.stderr


@pytest.mark.parametrize(
    ("path", "value"),
    [
        (["format"], 2),
        (["micro_batches"], [8, 2, 64]),
        (["weights"], []),
        (["device"], "tpu"),
        (["job", "dsbatch"], 3),
        (["passes", 0, "forward_seconds", 0], [1.0]),
        (["passes", 0, "saved_bytes", 0, 0], -1),
        (["passes", 0, "precision"], "fp8"),
        (["transfers", 0, "send_seconds"], "fast"),
        (["runs"], [vars(CalibrationRun([9], 2, 2, 1.0, [1, 1]))]),
    ],
)
def test_a_damaged_profile_is_refused(tmp_path, path, value):
    file = tmp_path / "profile.json"
    write_profile(file, made_up())
    assert read_profile(tmp_path) == made_up()
    content = json.loads(file.read_text())
    reduce(getitem, path[:-1], content)[path[-1]] = value
    file.write_text(json.dumps(content))
    with pytest.raises(UnreadableError, match=r"profile\.json"):
        read_profile(file)


def test_the_best_job_has_its_own_output_dir(plan, tmp_path):
    assert "learning rate" not in plan("--gpus", 2, "-o", "out").stdout
    assert job_for(read_job(str(tmp_path / "out/best.json")), 2).output_dir == tmp_path / "out/run"


def test_another_global_batch_gets_the_advice_of_generate(plan, cli, write):
    write(made_up().job)
    flags = "--gpus", 2, "--json"
    advice = json.loads(cli("generate", "--base", "job.json", "--global-batch", 512, *flags).stdout)[
        "warnings"
    ]
    assert json.loads(plan("--global-batches", 512, *flags).stdout)["warnings"] == advice[-1:]
    assert "learning rate" in advice[-1]

    script = "plan", "--config", "megatron-gpt", "--memory", "80GiB", "--global-batches", 512, "-o", "out"
    assert "from 0.00012 to 0.00024" in json.loads(cli(*script, "--json").stdout)["warnings"][0]
