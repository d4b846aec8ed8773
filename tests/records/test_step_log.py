import random
import subprocess
import sys
import tracemalloc
from contextlib import closing
from dataclasses import replace

import pytest

from dsbatch.errors import DsbatchError
from dsbatch.records.run import Step, summary_of
from dsbatch.records.step_breakdown import PARTS
from dsbatch.records.step_log import StepLog, read_steps, stream_steps
from dsbatch.reports.run import RunReport
from dsbatch.units import GIB


def step_of(number, ranks=2):
    draw = random.Random(number)
    peaks = [draw.randrange(100 * GIB, 140 * GIB) for _ in range(ranks)]
    breakdown = {part: [round(draw.uniform(100, 999), 6) for _ in range(ranks)] for part in PARTS}
    budgets = [draw.randrange(140 * GIB, 180 * GIB) for _ in range(ranks)]
    return Step(
        number, 0, 1 / 3, 1e-4 / 3, 1 / 3, 2**20, 2**20, 16, 16, ranks, peaks, budgets, None, 0, breakdown
    )


def log(folder, steps, keep=None):
    with closing(StepLog(folder)) as opened:
        if keep is not None:
            opened.keep(keep)
        for step in steps:
            opened.append(step)
    return folder / "steps.jsonl"


DAMAGE = {
    "NULs": lambda content: content + bytes(4096),
    "NULs on a line": lambda content: content + bytes(99) + b"\n",
    "NULs in a record": lambda content: content[:-50] + bytes(50),
    "NULs for the newline": lambda content: b"\n".join(content.split(b"\n")[:3]) + bytes(9),
    "half a line": lambda content: content[:-50],
    "UTF-16": lambda content: content.decode().encode("utf-16"),
    "BOM and CRLF": lambda content: content.decode().replace("\n", "\r\n").encode("utf-8-sig"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_log_is_read_and_continued_after(tmp_path, kind):
    steps = list(map(step_of, range(6)))
    path = log(tmp_path, steps[:5])
    path.write_bytes(DAMAGE[kind](path.read_bytes()))
    assert read_steps(tmp_path)[:3] == steps[:3]
    log(tmp_path, steps[3:], keep=3)
    assert read_steps(tmp_path) == steps


def test_a_damaged_line_in_the_middle_stops_neither_a_resume_nor_the_summary(tmp_path):
    path, faults = log(tmp_path, map(step_of, range(4))), []
    path.write_text(path.read_text().replace('"step": 1,', "?"))
    log(tmp_path, [step_of(3)], keep=3)
    assert [step.step for step in stream_steps(tmp_path, faults.append)] == [0, 2, 3]
    assert "steps.jsonl:2" in faults[0]


def test_a_new_run_keeps_the_records_of_earlier_ones(tmp_path):
    for count, keep in ((1, None), (2, None), (3, 0)):
        log(tmp_path, map(step_of, range(count)), keep)
    assert [len(read_steps(tmp_path / name)) for name in ("earlier-1", "earlier-2", ".")] == [1, 2, 3]


def test_a_users_own_log_is_refused(tmp_path):
    (tmp_path / "steps.jsonl").write_text('{"step": 0}')
    with pytest.raises(DsbatchError, match="did not write"):
        StepLog(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["steps.jsonl"]


@pytest.mark.parametrize("ranks", [1, 32, 33, 64, 4096])
def test_a_record_is_under_4_kb_and_keeps_the_extremes(tmp_path, ranks):
    steps = [
        replace(step_of(number, ranks), change={"reason": "memory", "message": "x" * 200})
        for number in range(3)
    ]
    assert max(map(len, log(tmp_path, steps).read_bytes().splitlines())) < 4000
    for step, stored in zip(steps, read_steps(tmp_path), strict=True):
        assert (stored.fullest, max(stored.peak_bytes)) == (step.fullest, max(step.peak_bytes))
        assert stored.peak_bytes == [step.peak_bytes[rank] for rank in stored.ranks or range(ranks)]
    summary, whole = summary_of(stream_steps(tmp_path)), summary_of(steps)["split_seconds"]
    kept = summary.get("ranks", range(ranks))
    assert len(kept) >= min(28, ranks)
    assert summary["split_seconds"] == {part: [whole[part][rank] for rank in kept] for part in PARTS}


def test_a_reports_memory_does_not_grow_with_the_run(tmp_path):
    peaks, step = [], step_of(0, 1)
    for count in (4000, 12000):
        steps = (
            replace(step, step=n, micro_batch=1 + n % 2, peak_bytes=[GIB**2 if n == 777 else 1])
            for n in range(count)
        )
        log(tmp_path / str(count), steps)
        tracemalloc.start()
        timeline = RunReport.read(tmp_path / str(count)).timeline
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert (timeline.span_count, timeline.first_over_budget) == (count, [777])
        assert max(timeline.points, key=lambda point: point.peak).step == 777
    assert peaks[1] < 1.2 * peaks[0]


def test_a_log_that_is_never_closed_frees_its_directory_in_silence(tmp_path):
    program = "import os, pathlib, dsbatch.records.step_log as m; os.log = m.StepLog(pathlib.Path('run'))"
    ended = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert (ended.returncode, ended.stderr, list(tmp_path.iterdir())) == (0, "", [])
