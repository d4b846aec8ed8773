import pytest

from dsbatch.errors import DsbatchError
from dsbatch.records import checkpoints
from dsbatch.records.checkpoints import Manifest


def save(directory, step, files=("state",)):
    checkpoints.begin(directory)
    (checkpoints.scratch_of(directory) / "state").write_text("1234")
    checkpoints.commit(directory, Manifest(step, {}, 1, [], {}, {}, dict.fromkeys(files, 4)))


def test_the_newest_whole_one_counts(tmp_path):
    assert checkpoints.newest(tmp_path) == (None, [])
    for step in (2, 9, 10):
        save(tmp_path, step)
    checkpoints.begin(tmp_path)
    assert [path.name for path in checkpoints.listed(tmp_path)] == ["step-10", "step-9"]
    (checkpoints.folder_of(tmp_path, 10) / "state").write_text("12")
    saved, [fault] = checkpoints.newest(tmp_path)
    assert saved.step == 9 and "truncated" in fault
    save(tmp_path, 10)
    assert checkpoints.newest(tmp_path)[0].step == 10


def test_a_run_is_not_started_from_scratch_over_a_damaged_checkpoint(tmp_path):
    save(tmp_path, 2)
    (checkpoints.folder_of(tmp_path, 2) / "checkpoint.json").write_text("{")
    with pytest.raises(DsbatchError, match="--overwrite"):
        checkpoints.newest(tmp_path)


def test_files_that_rank_0_cannot_see_make_no_checkpoint(tmp_path):
    with pytest.raises(DsbatchError, match="all nodes share"):
        save(tmp_path, 2, ["state", "elsewhere"])
    assert not checkpoints.listed(tmp_path)
