"""Programs written against a release keep working.

Each surface.json is what surface.py printed at a release. That of eb3190c has only the members that its
manual shows.
"""

import json
from pathlib import Path

import pytest

from tests.release.surface import surface

HERE = Path(__file__).parent
RELEASES = {
    "a8e9e4f": json.loads((HERE / "surface.json").read_text()),
    "eb3190c": json.loads((HERE / "eb3190c/surface.json").read_text()),
}


def names_of(kind):
    pairs = [(release, name) for release, released in RELEASES.items() for name in released[kind]]
    return pytest.mark.parametrize(("release", "name"), pairs)


@pytest.fixture(scope="module")
def present():
    return surface()


def assert_accepts_the_same_calls(old, new):
    positional = [each for each in old if each["kind"] != "KEYWORD_ONLY"]
    assert new[: len(positional)] == positional
    assert [each for each in old if each not in new] == []
    assert [each for each in new if each not in old and "default" not in each] == []


@names_of("functions")
def test_a_function_takes_what_it_took(present, release, name):
    assert_accepts_the_same_calls(RELEASES[release]["functions"][name], present["functions"][name])


@names_of("classes")
def test_a_class_has_what_it_had(present, release, name):
    for member, parameters in RELEASES[release]["classes"][name].items():
        found = present["classes"][name][member]
        assert (found is None) == (parameters is None), member
        assert_accepts_the_same_calls(parameters or [], found or [])
    assert set(RELEASES[release]["bases"].get(name, ())) <= set(present["bases"].get(name, ()))


@names_of("commands")
def test_a_command_has_its_flags_and_requires_no_new_one(present, release, name):
    old, new = RELEASES[release]["commands"][name], present["commands"][name]
    for flag, form in old.items():
        assert new[flag] | {"required": form["required"]} == form, flag
    assert [flag for flag in new if new[flag]["required"] and not old.get(flag, {}).get("required")] == []


@pytest.mark.parametrize("release", RELEASES)
def test_a_job_has_its_keys(present, release):
    assert set(RELEASES[release]["job_keys"]) <= set(present["job_keys"])
