"""A launch's relative paths are looked for in the folder that the script has changed to."""

from pathlib import Path

import pytest

from dsbatch.job_files.recognition import open_job
from dsbatch.job_files.scripts.embedded import inputs_of
from tests.job_files.tools.jobs import FLAGS, job, verdict

LAUNCH = f"deepspeed --num_gpus 8 train.py --deepspeed ds.json {FLAGS}"


@pytest.fixture(autouse=True)
def configs(tmp_path, write):
    (tmp_path / "a/b").mkdir(parents=True)
    (tmp_path / "empty").mkdir()
    for name in ("ds.json", "a/ds.json", "a/b/ds.json"):
        write({"train_batch_size": "auto"}, name)


@pytest.mark.parametrize(
    ("script", "folder"),
    [
        ("cd a/b\nLAUNCH", "a/b"),
        ("cd a || exit\ncd -- 'b' && LAUNCH\ncd ..", "a/b"),
        ('D=a\ncd "${D}/b"\ncd ..\nLAUNCH', "a"),
        ("cd $REPO\ncd ROOT/a\nLAUNCH", "a"),
        ("pushd a > /dev/null\npushd b\npopd\nLAUNCH\npopd", "a"),
        ("cd a\nbash -c 'LAUNCH'", "a"),
        ("pushd a\npopd\nLAUNCH", "."),
        ("(cd a)\nLAUNCH", "."),
        ("cd a\ncd -\nLAUNCH", "."),
        ("cd missing\nLAUNCH", "."),
        ("cd $REPO\ncd a\nLAUNCH", "."),
        ('cd "$(dirname "$0")/.."\nLAUNCH', "."),
        ("if hostname; then cd a; fi\nLAUNCH", "."),
    ],
)
def test_the_config_is_read_in_the_folder_of_the_launch(script, folder, tmp_path):
    [path] = job(script.replace("LAUNCH", LAUNCH).replace("ROOT", str(tmp_path))).inputs
    assert Path(path).resolve() == (tmp_path / folder / "ds.json").resolve()


def test_a_relative_cd_may_start_in_the_folder_of_the_script():
    assert job(f"cd b\n{LAUNCH}", "a/run.sh").inputs == {"a/b/ds.json"}


def test_env_gives_the_folder(write):
    write(f"cd $REPO\n{LAUNCH}", "run.sh")
    assert open_job("run.sh", {"REPO": "a"}).inputs == {"a/ds.json"}


def test_a_config_in_another_folder_does_not_stand_in_for_a_missing_one():
    assert not job(f"cd empty\n{LAUNCH}").inputs
    assert "The script changes to empty" in str(verdict(f"cd empty\n{LAUNCH}"))


def test_megatrons_config_is_read_in_the_folder_of_the_launch():
    flags = "--micro-batch-size 2 --num-layers 2 --deepspeed --deepspeed_config ds.json"
    assert inputs_of(job(f"cd a\ndeepspeed pretrain_gpt.py {flags}")) == {"a/ds.json"}


def test_the_program_is_read_in_the_folder_of_the_launch(write):
    write("loss = InfoNCE()", "train.py")
    write("loss = MultipleNegativesRankingLoss(model, gather_across_devices=True)", "a/train.py")
    write("loss = CrossEntropyLoss()", "a/b/train.py")
    assert job(f"cd a\n{LAUNCH}").negatives.scope == "all ranks"
    assert job(f"cd a/b\n{LAUNCH}").negatives is None
    assert job(f"cd missing\n{LAUNCH}").negatives.scope == "unknown"
