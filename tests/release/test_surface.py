"""Programs written against a release keep working. surface.json is what surface.py printed at a8e9e4f."""

import json
from pathlib import Path

import pytest

from tests.release.surface import surface

RELEASED = json.loads(Path(__file__).with_name("surface.json").read_text())


@pytest.fixture(scope="module")
def present():
    return surface()


def assert_accepts_the_same_calls(old, new):
    positional = [each for each in old if each["kind"] != "KEYWORD_ONLY"]
    assert new[: len(positional)] == positional
    assert [each for each in old if each not in new] == []
    assert [each for each in new if each not in old and "default" not in each] == []


@pytest.mark.parametrize("name", RELEASED["functions"])
def test_a_function_takes_what_it_took(present, name):
    assert_accepts_the_same_calls(RELEASED["functions"][name], present["functions"][name])


@pytest.mark.parametrize("name", RELEASED["classes"])
def test_a_class_has_what_it_had(present, name):
    for member, parameters in RELEASED["classes"][name].items():
        found = present["classes"][name][member]
        assert (found is None) == (parameters is None), member
        assert_accepts_the_same_calls(parameters or [], found or [])
    assert set(RELEASED["bases"].get(name, ())) <= set(present["bases"].get(name, ()))


@pytest.mark.parametrize("name", RELEASED["commands"])
def test_a_command_has_its_flags_and_requires_no_new_one(present, name):
    old, new = RELEASED["commands"][name], present["commands"][name]
    for flag, form in old.items():
        assert new[flag] | {"required": form["required"]} == form, flag
    assert [flag for flag in new if new[flag]["required"] and not old.get(flag, {}).get("required")] == []


def test_a_job_has_its_keys(present):
    assert set(RELEASED["job_keys"]) <= set(present["job_keys"])
