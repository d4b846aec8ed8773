"""Costly scripts are answered, or refused by the budget. `benchmarks/script_limits.py` times them."""

import gc

import pytest

from benchmarks.script_limits import LAUNCH, repeated, scripts
from dsbatch.errors import DsbatchError, UnreadableError
from dsbatch.job_files.job_file import check
from dsbatch.job_files.layout import Layout
from dsbatch.job_files.megatron.script import parse_script
from dsbatch.job_files.megatron.script_file import MegatronFile
from dsbatch.job_files.scripts.editing import with_settings
from dsbatch.job_files.shell.budget import MAX_WORK

SCRIPTS = dict(scripts())


def checked(text):
    return check(MegatronFile(parse_script("run.sh", text, {})), Layout(None))


def work(text):
    return parse_script("run.sh", text + LAUNCH, {}).trace.budget.spent


@pytest.mark.parametrize(
    "name",
    [
        "15,000 assignments",
        "command prefixes",
        "a long name in arithmetic",
        "a long loop header",
        "a regular expression",
        "many flags",
        "alternative flags",
        "a large JSON",
    ],
)
def test_a_large_script_is_answered(name):
    assert checked(SCRIPTS[name]).sizes.global_batch == 64


@pytest.mark.parametrize(
    "name",
    [
        "a doubling array",
        "a doubling array of empty items",
        "doubling arguments",
        "doubling alternatives",
        "a long unknown name",
        "variables and ifs",
        "variables and $#",
        "exports and shells",
        "one value in many branches",
        "array appends",
        "captured output",
        "a tree of case arms",
        "assignments in arithmetic",
        "patterns that backtrack",
        "long patterns",
        "replacements",
        "sed",
        "an ambiguous parse",
        "launches with other flags",
        "a long layout",
        "many JSON files",
    ],
)
def test_a_costly_script_is_refused(name):
    with pytest.raises(UnreadableError, match=r"run\.sh:\d+: .* limit"):
        checked(SCRIPTS[name])
    assert gc.isenabled()


def test_sourced_files_share_the_budget(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.sh").write_text("M=4\n" + "# a comment\n" * 5000)
    assert checked("source other.sh" + LAUNCH).sizes.micro_batch == 4
    with pytest.raises(UnreadableError, match="limit"):
        checked("source other.sh\n" * 100 + LAUNCH)


@pytest.mark.parametrize("line", ["V§=1\n", "export V§=1; run\n", "echo some words to print\n"])
def test_the_work_on_plain_statements_is_linear(line):
    assert work(repeated(line, 2000)) < 5 * work(repeated(line, 500))


def test_an_assignment_drops_the_items_that_were_set_by_index():
    assert checked("A[1]=2; A=(8 4); M=${A[1]}" + LAUNCH).sizes.micro_batch == 4
    assert checked("A[1]=2; (A=(8 8)); A=(8 4); M=${A[1]}" + LAUNCH).sizes.micro_batch == 4


def test_the_errors_are_kept_among_too_many_findings():
    verdict = checked("--a\n" * 300 + LAUNCH + "--num-layers 0")
    assert len(verdict.findings) == 201 and len(verdict.errors) == 1
    assert any("200 most serious" in finding.cause for finding, _ in verdict.findings)


def test_the_readings_of_an_edit_share_a_limit():
    script = parse_script("run.sh", "A=x\n" + "A=$A$A\n" * 20 + LAUNCH, {})
    assert script.trace.budget.spent > MAX_WORK / 2
    assert with_settings(script, {"micro-batch-size": 2}, {}).arguments.number("micro-batch-size") == 2
    with pytest.raises(DsbatchError, match="read again after each edit"):
        with_settings(script, {f"flag-{number}": 1 for number in range(10)}, {})
