import json

import pytest

FILE = '\ufeff{\r\n\t"train_batch_size": 192, // ours\r\n'
FILE += '\t"train_micro_batch_size_per_gpu": 12,\r\n\t"a": 5e8,\r\n}'


def test_stdout_is_the_config_alone(cli):
    result = cli("generate", "--gpus", 8, "--pp", 2, "--global-batch", 512, "--max-micro-batch", 24)
    assert list(json.loads(result.stdout).values()) == [512, 16, 8]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_in_place_changes_the_sizes_and_shows_before_and_after(cli, write, tmp_path, encoding):
    file = write(FILE.encode(encoding))
    result = cli("generate", "--base", file, "--gpus", 6, "--from-gpus", 8, "--in-place")
    assert file.read_bytes() == FILE.replace("12,", "8,").encode(encoding)
    assert list(tmp_path.iterdir()) == [file]
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert {"global batch 192 192", "micro-batch 12 8", "accumulation 2 4", "data-parallel ranks 8 6"} <= set(
        lines
    )
    assert "accumulate_grad_batches=4" in result.stdout


def test_sizes_that_cannot_be_met_leave_the_file_alone(cli, write):
    file = write(FILE)
    result = cli("generate", "--base", file, "--gpus", 7, "--in-place", "--json")
    assert (result.returncode, file.read_bytes()) == (1, FILE.encode())
    assert json.loads(result.stdout)["nearest"][0]["global_batch"] == 189


@pytest.mark.parametrize(
    "arguments",
    [
        "--global-batch 8",
        "--gpus 0",
        "--gpus 2 --template zero9",
        "--gpus 2 --in-place",
        "--gpus 2 --micro-batch 2 -o .",
    ],
)
def test_flags_that_cannot_be_read(cli, arguments):
    assert cli("generate", *arguments.split()).returncode == 2


def test_o_keeps_a_hand_written_config_and_replaces_an_earlier_output(cli, write):
    file = write(FILE)
    result = cli("generate", "--gpus", 2, "--global-batch", 64, "-o", file)
    assert (result.returncode, file.read_bytes()) == (2, FILE.encode()) and "--base" in result.stderr
    for gpus in (2, 4):
        assert cli("generate", "--gpus", gpus, "--template", "zero2", "-o", "new.json").returncode == 0
        assert cli("generate", "--gpus", gpus, "--base", file, "-o", file).returncode == 0
