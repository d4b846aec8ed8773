import json
import os

from dsbatch.job_files.syntax.reading import script_templates
from dsbatch.units import GIB

SCRIPT = script_templates()["megatron-gpt"].read_text()


def test_check_says_what_is_known_a_default_and_wrong(cli, write):
    write(SCRIPT, "run.sh")
    [file] = json.loads(cli("check", "run.sh", "--json").stdout)["files"]
    assert file["ok"] and file["sizes"]["accumulation"] == 64 and not file["findings"]
    assert file["values"]["--micro-batch-size"] == {
        "value": 1,
        "state": "known",
        "line": 11,
        "variable": None,
    }
    assert file["values"]["gpus"]["state"] == "default"
    result = cli("check", "run.sh", "--env", "NODES=3")
    assert result.returncode == 1 and "run.sh:12" in result.stdout and "252" in result.stdout


def test_generate_keeps_the_script_runnable(cli, write, tmp_path):
    write(SCRIPT, "run.sh").chmod(0o755)
    assert cli("generate", "--base", "run.sh", "--tp", 4, "--micro-batch", 2, "-o", "new.sh").returncode == 0
    assert (tmp_path / "new.sh").read_text() == SCRIPT.replace("TP=2", "TP=4").replace(
        "BATCH=1\n", "BATCH=2\n"
    )
    assert os.access(tmp_path / "new.sh", os.X_OK)
    assert cli("generate", "--base", "run.sh", "--tp", 3, "--in-place").returncode == 1
    assert (tmp_path / "run.sh").read_text() == SCRIPT


def test_flags_and_a_json_that_agree(cli):
    sizes = "--gpus 16 --tp 2 --pp 2 --global-batch 64 --micro-batch 4"
    flags, _, config = cli("generate", "--format", "megatron", *sizes.split()).stdout.partition("\n")
    assert flags.split()[1::2] == ["2", "2", "4", "64"]
    assert list(json.loads(config).values()) == [64, 4, 4]


def test_plan_recommends_the_smallest_tp_pp_that_fits(cli, tmp_path):
    found = json.loads(
        cli("plan", "--config", "megatron-gpt", "--memory", "40GiB", "-o", "p", "--json").stdout
    )
    fitting = [each for each in found["candidates"] if max(each["peak_bytes"]) <= 40 * GIB]
    best = found["recommended"]
    order = [
        (-each["data_parallel"], each["context_parallel"], -each["micro_batch"]) for each in (best, *fitting)
    ]
    assert order[0] == min(order) and 0 < len(fitting) < len(found["candidates"])
    assert not any(each["measured"] for each in found["candidates"])
    [file] = json.loads(cli("check", "p/best.sh", "--json").stdout)["files"]
    assert file["ok"] and file["sizes"] == {name: best[name] for name in file["sizes"]}
    assert "estimates" in cli("report", "p").stdout

    result = cli("plan", "--config", "megatron-gpt", "--memory", "8GiB", "-o", "p", "--overwrite")
    assert result.returncode == 1 and "None fits" in result.stdout and not (tmp_path / "p/best.sh").exists()
