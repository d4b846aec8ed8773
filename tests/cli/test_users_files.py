"""No command deletes or replaces an input, or a file that dsbatch did not write."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from dsbatch.records.ownership import OutputDirectory

RELEASED = Path(__file__).parents[1] / "release/files"
TRAIN = "train --config job.json --gpus 2 --overwrite --set dsbatch.output_dir="
TUNE = r"--gpus 2 --trials 2 --metric speed:.(\d+) --maximize --overwrite -- python program.py {micro_batch}"
ESTIMATE = "plan --config megatron-gpt --memory 80GiB --overwrite -o "


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent))
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    (tmp_path / "mine").mkdir()
    for name in ("model.pt", "best.json", "best.sh", "table.csv"):
        (tmp_path / "mine" / name).write_text("mine")
    (tmp_path / "hosts").write_text("a slots=2")
    (tmp_path / "link.csv").symlink_to("run/model.pt")
    (tmp_path / "loop").symlink_to("loop")


@contextmanager
def unchanged(folder):
    def contents():
        return {
            path: path.is_file() and path.read_bytes()
            for path in folder.rglob("*")
            if "__pycache__" not in path.parts
        }

    before = contents()
    yield
    assert contents() == before


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (TRAIN + "run --set dsbatch.weights=run/model.pt", "is an input"),
        (TRAIN + "run --set dsbatch.weights=link.csv", "is an input"),
        (TRAIN + "run --set dsbatch.weights=run/checkpoints/step-4/state-0-0.pt", "will delete"),
        (TRAIN + "mine", "did not write mine/model.pt"),
        (TRAIN + "loop/run", "symbolic links"),
        ("plan --config estimate/best.sh --memory 1GiB -o estimate --overwrite", "is an input"),
        ("plan --config plan/best.json --gpus 2 -o plan --overwrite", "is an input"),
        ("plan --profile plan --gpus 2 -o mine --overwrite", "did not write mine/best.json"),
        (ESTIMATE + "mine", "did not write mine/best.sh"),
        (ESTIMATE + "loop", "symbolic links"),
        ("sweep --config sweep/best.json --gpus 2 -o sweep --overwrite", "is an input"),
        ("sweep --config job.json --gpus 2 -o mine", "did not write mine/best.json"),
        (f"tune ds_config.json -o mine {TUNE}", "did not write mine/best.json"),
        (f"tune study/trial-1/ds_config.json -o study {TUNE}", "is an input"),
        (f"tune ds_config.json -o study {TUNE} --data=study/trial-0/log.txt", "is an input"),
        (f"tune ds_config.json -o loop {TUNE}", "symbolic links"),
        ("report run --csv run/model.pt --overwrite", "a job's results"),
        ("report run --csv link.csv --overwrite", "a job's results"),
        ("report run --html run/checkpoints/step-4/checkpoint.json --overwrite", "a job's results"),
        ("report run --html job.json", "not an earlier report"),
        ("report run --csv mine/table.csv", "not an earlier report"),
        ("report run --csv both --html both", "its own file"),
        ("report run --csv loop", "symbolic links"),
        ("report run --csv /dev/full", "Free some space"),
        ("generate --template demo --gpus 2 -o run/summary.json", "a job's results"),
        ("generate --template demo --gpus 2 -o model-after-7-steps.pt", "not a config"),
        ("generate --template demo --hostfile hosts -o hosts", "is an input"),
        ("generate --template demo --gpus 2 -o loop", "symbolic links"),
    ],
)
def test_it_is_refused_and_nothing_changes(cli, tmp_path, command, message):
    with unchanged(tmp_path):
        result = cli(*command.split())
    assert result.returncode and message in result.stderr, result.stderr


def test_overwrite_replaces_a_released_studys_trials_and_leaves_the_users(cli, tmp_path):
    for name in ("trial-77/log.txt", "trial-1/stale"):
        (tmp_path / "study" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "study" / name).write_text("mine")
    for _ in range(2):
        assert cli(*f"tune ds_config.json -o study {TUNE}".split()).returncode == 0
    assert (tmp_path / "study/trial-77/log.txt").exists() and not (tmp_path / "study/trial-1/stale").exists()


def test_a_trial_does_not_take_a_users_folder_of_its_name(cli, tmp_path):
    (tmp_path / "trial-1").mkdir()
    (tmp_path / "trial-1/log.txt").write_text("mine")
    assert "did not write trial-1" in cli(*f"tune ds_config.json -o . {TUNE}".split()).stderr
    assert (tmp_path / "trial-1/log.txt").read_text() == "mine"


def test_its_own_results_are_replaced_even_if_damaged_until_the_user_edits_them(cli, tmp_path):
    assert cli(*(ESTIMATE + "estimate").split()).returncode == 0
    (tmp_path / "estimate/candidates.json").write_text("{")
    assert cli(*(ESTIMATE + "estimate").split()).returncode == 0
    with (tmp_path / "estimate/best.sh").open("a") as file:
        file.write("# Mine.")
    with unchanged(tmp_path):
        assert "changed since" in cli(*(ESTIMATE + "estimate").split()).stderr


def test_a_report_replaces_an_earlier_one_and_any_other_file_only_if_asked(cli, tmp_path):
    for flags in (["--overwrite"], []):
        assert cli("report", "run", "--csv", "mine/table.csv", "--html", "page.html", *flags).returncode == 0
    assert len((tmp_path / "mine/table.csv").read_text().splitlines()) == 5
    assert [each["kind"] for each in json.loads(cli("report", "run", "sweep", "run", "--json").stdout)] == [
        "run",
        "sweep",
        "run",
    ]


@pytest.mark.parametrize(
    "command", [TRAIN + "new", ESTIMATE + "new", "sweep --config job.json --gpus 2 -o new"]
)
def test_a_second_job_in_a_directory_is_refused(cli, tmp_path, command):
    with unchanged(tmp_path), OutputDirectory(tmp_path / "new").claimed([]):
        result = cli(*command.split())
    assert result.returncode == 1 and "Another job is writing to new" in result.stderr


def test_in_place_refuses_a_read_only_file_and_keeps_the_owner(cli, tmp_path):
    path, command = (
        tmp_path / "job.json",
        ["generate", "--base", "job.json", "--gpus", 2, "--micro-batch", 2, "--in-place"],
    )
    path.chmod(0o444)
    with unchanged(tmp_path):
        assert "read-only" in cli(*command).stderr
    owner = (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(path, *owner)
    path.chmod(0o640)
    assert cli(*command).returncode == 0
    assert (path.stat().st_uid, path.stat().st_gid, path.stat().st_mode & 0o777) == (*owner, 0o640)


@pytest.mark.parametrize(
    "command", ["report run", "report run --json", "report run --csv -", "schema", "check job.json --json"]
)
def test_a_full_disk_behind_stdout_gets_a_message(tmp_path, command):
    with Path("/dev/full").open("w") as full:
        words = [sys.executable, "-m", "dsbatch", *command.split()]
        result = subprocess.run(words, cwd=tmp_path, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1) and "No space left" in result.stderr


@pytest.mark.parametrize("target", ["sizes.sh", "zero.json"])
def test_generate_does_not_replace_a_file_that_the_script_reads(cli, tmp_path, target):
    (tmp_path / "sizes.sh").write_text("LAYERS=2\n")
    (tmp_path / "zero.json").write_text('{"train_micro_batch_size_per_gpu": 1}')
    (tmp_path / "run.sh").write_text(
        "source sizes.sh\ntorchrun --nproc_per_node 2 pretrain_gpt.py --micro-batch-size 1 "
        "--global-batch-size 8 --num-layers $LAYERS --deepspeed --deepspeed_config zero.json\n"
    )
    with unchanged(tmp_path):
        assert "is an input" in cli("generate", "--base", "run.sh", "--gpus", 4, "-o", target).stderr


def test_a_plan_refuses_a_misspelt_setting(cli, tmp_path):
    with unchanged(tmp_path):
        result = cli(*(ESTIMATE + "new --set vocab_sise=100").split())
    assert result.returncode == 2 and 'Did you mean "vocab-size"' in result.stderr
