"""`report --html` in a real browser, and `--csv`."""

import csv
import shutil

import pytest
from playwright.sync_api import sync_playwright

from dsbatch.records.candidates import Candidate, write_candidates
from dsbatch.records.run import Step
from dsbatch.records.step_breakdown import PARTS
from dsbatch.records.step_log import StepLog
from dsbatch.units import MIB

MARKUP = "</script><img src=x onerror=alert(1)><!--$script"
FORMULA = '=HYPERLINK("x");@SUM(1)'
BREAKDOWN = {part: [0.1 * (index + 1), 0.1 * (5 - index)] for index, part in enumerate(PARTS)}


@pytest.fixture
def directories(tmp_path):
    def measured(size, seconds, peak):
        figures = {"seconds_per_step": seconds, "peak_bytes": [MIB, peak * MIB], "split_seconds": BREAKDOWN}
        return Candidate(2, size, 256, 1, 256 // size, [6], measured=True, **figures)

    candidates = [
        measured(8, 4, 800),
        measured(64, 1, 900),
        measured(256, 2, 1000),
        Candidate(2, 7, 256, error=MARKUP),
    ]
    write_candidates(tmp_path / "<b>one", candidates, {"job": {"dsbatch": {"model": MARKUP}}, "gpus": 2})
    write_candidates(tmp_path / FORMULA, [measured(32, 0.5, 950)], {})
    for number, size in enumerate((64, 64, 8)):
        change = {"reason": "memory", "message": MARKUP} if size == 8 else None
        memory = [(800 + size) * MIB] * 2, [900 * MIB] * 2
        step = Step(
            number,
            0,
            None if number == 1 else -0.5,
            0.1,
            1.5,
            256,
            256,
            size,
            256 // size,
            1,
            *memory,
            change,
            0,
            BREAKDOWN,
        )
        StepLog(tmp_path / "run").append(step)
    return "<b>one", FORMULA, "run"


@pytest.fixture
def page():
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("there is no chromium")
    with sync_playwright() as playwright:
        opened = playwright.chromium.launch(executable_path=browser).new_context(offline=True).new_page()
        faults = []
        for event in ("pageerror", "dialog", "console"):
            opened.on(event, lambda fault: faults.append(fault))
        opened.on("request", lambda request: request.url.endswith(".html") or faults.append(request))
        yield opened
        assert not faults


def test_the_page(cli, tmp_path, directories, page):
    assert cli("plan", "--config", "megatron-gpt", "--memory", "80GiB", "-o", "layouts").returncode == 0
    assert cli("report", *directories, "layouts", "--html", "report.html").returncode == 0
    page.goto((tmp_path / "report.html").as_uri())
    front, layouts, runs = page.locator("section").all()
    assert MARKUP in front.inner_text() and not page.locator("img, b").count()
    assert front.locator(".point").count() == 4 and "estimate" in layouts.locator(".answers").inner_text()

    front.locator(".point.best").first.hover()
    assert "micro-batch 64, accumulation 4, global batch 256, stages 2, cuts [6]" in page.inner_text("#tip")
    for budget, first, second in (("950", 64, "micro-batch 32"), ("899", 8, "nothing fits")):
        front.get_by_role("slider").fill(budget)
        answers = front.locator(".answers > p:not(.legend)").all_inner_texts()
        assert f"micro-batch {first}," in answers[0] and second in answers[1]

    memory = runs.locator("svg").first
    memory.hover(position={"x": memory.bounding_box()["width"] - 5, "y": 50})
    assert f"step 2: micro-batch 8 × 32, global 256, 808 MiB of 900 MiB. {MARKUP}" in page.inner_text("#tip")
    widths = [each.bounding_box()["width"] for each in runs.locator(".bar").first.locator("div").all()]
    assert [width / widths[0] for width in widths] == pytest.approx([1, 2, 3, 4, 5], rel=0.02)


def test_the_spreadsheet_runs_nothing_and_keeps_its_numbers(cli, tmp_path, directories):
    assert cli("report", *directories, "--csv", "all.csv").returncode == 0
    with (tmp_path / "all.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["kind"] for row in rows] == ["sweep"] * 5 + ["run"] * 3
    assert (rows[1]["samples_per_second"], rows[1]["pareto"], rows[3]["error"]) == ("256.0", "True", MARKUP)
    assert (rows[4]["directory"], rows[5]["loss"]) == ("'=HYPERLINK(\"x\");'@SUM(1)", "-0.5")
    assert cli("report", "run", "--csv", "run/steps.jsonl").returncode == 2
