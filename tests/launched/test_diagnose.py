import pytest

from dsbatch.diagnose.bottlenecks import Judge
from dsbatch.diagnose.record import DiagnosisRuns
from dsbatch.launching.tasks import RESULT_FILE
from dsbatch.records import json_io
from tests.launched.harness import GPUS, Cases, environment
from tests.launched.ranks.diagnose import JOBS


@pytest.fixture(scope="module")
def diagnosed(tmp_path_factory):
    cases = Cases("diagnose", tmp_path_factory.mktemp("diagnose"))
    return lambda name: json_io.read_record(DiagnosisRuns, cases.folder_of(name) / RESULT_FILE)


@pytest.mark.parametrize("name", JOBS)
def test_each_cause_gets_its_verdict(diagnosed, name):
    found = Judge(diagnosed(name)).causes()
    assert found[0].verdict == name.split()[0], found
    assert name == "compute" or found[0].advice.gain > 1.1


def test_the_advice_names_the_change(diagnosed):
    advice = {name: Judge(diagnosed(name)).causes()[0].advice for name in JOBS}
    assert advice["data"].settings == ["dsbatch.num_workers=4"]
    assert advice["pipeline"].settings == ["dsbatch.cuts=[4]"]
    assert "train_batch_size=32" in advice["small-batch"].settings
    assert "rank 1" in advice["straggler"].change and "rank 1" in advice["straggler on a pipeline"].change


def test_the_breakdown_finds_the_time_that_was_spent(diagnosed):
    data, straggler, pipeline = (diagnosed(name).runs[0] for name in ("data", "straggler", "pipeline"))
    assert min(data.split_seconds["data"]) >= 16 * 0.01 and min(data.split_seconds["compute"]) >= 0.036
    assert straggler.split_seconds["compute"][1] >= 16 * 0.024 > straggler.split_seconds["idle"][1]
    assert pipeline.split_seconds["idle"][0] > pipeline.split_seconds["compute"][0]
    for run in (data, straggler, pipeline):
        first, second = map(sum, zip(*run.split_seconds.values(), strict=True))
        assert [first, second] == pytest.approx([run.seconds_per_step] * 2, rel=0.25)


def test_the_command_says_what_a_second_rank_did(cli, write):
    config = {key: value for key, value in JOBS["compute"].items() if key != "train_batch_size"}
    result = cli("diagnose", "--config", write(config), "--gpus", 2, env=environment(2, GPUS))
    lines = [line.split() for line in result.stdout.splitlines()]
    assert result.returncode == 0 and "Verdict: " in result.stdout
    assert [line[:1] + line[3:] for line in lines if len(line) == 5 and line[-1].isdigit()] == [
        ["1", "16", "128"],
        ["2", "32", "64"],
    ]
    assert "global batch 2 times as large" in " ".join(result.stdout.split())
