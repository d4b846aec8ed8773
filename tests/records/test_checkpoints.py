import shutil
from pathlib import Path

import pytest

from dsbatch.errors import DsbatchError
from dsbatch.records import checkpoints
from dsbatch.records.checkpoints import Manifest

FILES = ("rank-0.pt", "state-0-0.pt")


def save(directory, step, files=FILES):
    checkpoints.begin(directory)
    for name in FILES:
        (checkpoints.scratch_of(directory) / name).write_text("1234")
    sums = {name: checkpoints.checksum(checkpoints.scratch_of(directory) / name) for name in FILES}
    checkpoints.commit(
        directory, Manifest(step, {}, 1, [], {"position": 64}, {}, dict.fromkeys(files, 4), sums)
    )
    return checkpoints.listed(directory)[0]


def names(directory):
    return [path.name for path in checkpoints.listed(directory)]


def test_the_two_newest_are_kept(tmp_path):
    for step in (2, 9, 10):
        save(tmp_path, step)
    checkpoints.begin(tmp_path)
    assert names(tmp_path) == ["step-10", "step-9"]


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("rank-0.pt", "34", "", "truncated"),
        ("checkpoint.json", "}", "", "not JSON"),
        ("checkpoint.json", '"position": 64', '"position": 65', "checksum"),
    ],
)
def test_a_damaged_one_is_named_and_later_replaced(tmp_path, name, old, new, message):
    path = save(tmp_path, 2) / name
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(DsbatchError, match=message):
        checkpoints.read(*checkpoints.listed(tmp_path))
    assert checkpoints.read(save(tmp_path, 2)).first_damage(FILES) is None
    assert names(tmp_path) == ["step-2"]


def test_other_bytes_of_the_same_length_are_found(tmp_path):
    (save(tmp_path, 2) / FILES[1]).write_text("1230")
    assert "state-0-0.pt is damaged" in checkpoints.read(*checkpoints.listed(tmp_path)).first_damage(FILES)


def test_zeroed_bytes_are_found_in_a_released_checkpoint_which_lists_no_checksums(tmp_path):
    folder = shutil.copytree(
        Path(__file__).parents[1] / "release/files/run/checkpoints/step-4", tmp_path / "step-4"
    )
    found = checkpoints.read(folder)
    assert not found.manifest.checksums and found.first_damage(found.manifest.files) is None
    content = (folder / FILES[1]).read_bytes()
    for start in range(0, len(content) - 512, 512):
        (folder / FILES[1]).write_bytes(damaged := content[:start] + bytes(512) + content[start + 512 :])
        assert bool(found.first_damage(FILES)) == (damaged != content)


def test_only_its_own_files_are_ever_deleted(tmp_path):
    folder = save(tmp_path, 2).parent
    shutil.copytree(folder / "step-2", folder / "step-77")
    theirs = ["step-5000/model.pt", "step-4/checkpoint.json", "step-2/notes.txt", "removed/a", "unfinished/a"]
    for name in theirs:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("mine")
    for step in (3, 4, 5):
        save(tmp_path, step)
    assert names(tmp_path) == ["step-5", "step-4-dsbatch"]
    checkpoints.clear(tmp_path)
    left = {str(path.relative_to(folder)) for path in folder.glob("*/*")}
    assert left == {*theirs, *(f"step-77/{name}" for name in (*FILES, "checkpoint.json"))}


def test_files_that_rank_0_cannot_see_make_no_checkpoint(tmp_path):
    with pytest.raises(DsbatchError, match="all nodes share"):
        save(tmp_path, 2, [*FILES, "elsewhere"])
    assert not checkpoints.listed(tmp_path)
