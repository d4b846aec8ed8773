import re
from pathlib import Path

import pytest

import dsbatch
from dsbatch.errors import UnreadableError
from dsbatch.job_files.layout import Layout
from dsbatch.job_files.megatron.known_flags import KNOWN_FLAGS, check_assumed
from dsbatch.job_files.megatron.script import read_script
from dsbatch.job_files.syntax.reading import script_templates
from dsbatch.tune.command import Command
from dsbatch.tune.targets.base import Request
from dsbatch.tune.varying import space_of, target_of

SCRIPT = read_script("megatron-gpt", {})


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("vocab-size", "128_256"),
        ("vocab-size", False),
        ("gpus", "16"),
        ("num-experts", "8"),
        ("swiglu", True),
        ("recompute-granularity", "full"),
        ("hidden-dropout", "0.0"),
        ("moe-layer-freq", "[0]*3+[1]*29"),
        ("lr", "3e-4"),
        ("mock-data", False),
    ],
)
def test_a_setting_that_can_be_assumed(flag, value):
    check_assumed({flag: value}, SCRIPT)


@pytest.mark.parametrize(
    ("flag", "value", "said"),
    [
        ("vocab-sise", "100", 'Did you mean "vocab-size"'),
        ("train-itres", "100", 'Did you mean "train-iters"'),
        ("zzz", "1", "Leave it out"),
        *(("vocab-size", value, "whole number") for value in ("abc", "-5", "0", "1.5", "", "9" * 5000, True)),
        ("swiglu", "0", "true or false"),
        ("recompute-granularity", "ful", "full, selective"),
        ("hidden-dropout", "2", "from 0 to 1"),
        ("tokenizer-type", True, "value"),
        ("lr", "abc", "a number"),
    ],
)
def test_a_setting_that_cannot(flag, value, said):
    with pytest.raises(UnreadableError, match=f"--set {flag}.*{said}"):
        check_assumed({flag: value}, SCRIPT)


def test_every_flag_that_the_rules_or_the_estimate_read_is_listed():
    package = Path(dsbatch.__file__).parent
    folders = ("job_files/megatron", "job_files/megatron/rules", "fit/megatron")
    paths = [path for folder in folders for path in package.glob(f"{folder}/*.py")]
    source = "".join(path.read_text() for path in paths)
    read = set(re.findall(r'\.(?:has|words?|number|needed|_drops)\("([\w-]+)"', source))
    assert read - set(KNOWN_FLAGS) == {"lr"}  # Only `generate` reads it.


def notes_on(varied):
    path = str(script_templates()["megatron-gpt"])
    target = target_of(Request(path, Layout(None), Command(("bash", "{config}"))))
    space_of(target, [varied], None)
    return " ".join(target.notes)


@pytest.mark.parametrize(
    ("varied", "meant"),
    [
        ("vocab_sise=1,2", "vocab-size"),
        ("log-intervl=1,2", "log-interval"),
        ("micro_bach=1,2", "micro_batch"),
    ],
)
def test_tune_refuses_a_misspelt_flag(varied, meant):
    with pytest.raises(UnreadableError, match=f'Did you mean "{meant}"'):
        notes_on(varied)


def test_tune_adds_a_flag_that_the_script_lacks():
    assert not notes_on("recompute-granularity=selective")
    assert "has no flag --manual-gc," in notes_on("manual-gc=true,false")
    assert "has no flag --tp-comm-overlap-rs-dgrad," in notes_on("--tp-comm-overlap-rs-dgrad=true,false")
