import json

import hjson
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from dsbatch.errors import DsbatchError
from dsbatch.job_files.sizes import SIZE_NAMES
from dsbatch.job_files.syntax.editing import with_values
from dsbatch.job_files.syntax.reading import parse

KEYS = list(SIZE_NAMES)
edits = st.dictionaries(st.sampled_from(KEYS), st.integers(1, 4096), min_size=1)
decoys = st.sampled_from(
    ["", ' /* "train_batch_size": 3, } */ ', " // train_batch_size: 3 {\n", " # é,\n", "\n\t"]
)
spellings = st.sampled_from(
    [
        "16",
        "16.0",
        "1e3",
        '"auto"',
        "'8'",
        "null",
        "true",
        "GBSIZE\n",
        "${bs},\n",
        "[1, 2]",
        '{"train_batch_size": 5e8}',
        "'''\n  a: 1,\n  '''",
        '"a, // b"',
    ]
)


@st.composite
def hjson_files(draw):
    pairs = []
    for key in draw(st.lists(st.sampled_from([*KEYS, "fp16", "é"]), unique=True)):
        quote, value = draw(st.sampled_from(['"', "'", ""])), draw(spellings)
        colon = draw(st.sampled_from([":", ": ", " : ", ":\n  "]))
        ending = "" if value.endswith("\n") else draw(st.sampled_from([",", " ,", "\n", " // no comma\n"]))
        pairs.append(f"{draw(decoys)}{quote}{key}{quote}{colon}{value}{ending}")
    body = "".join(pairs) + draw(decoys)
    text = f"{draw(decoys)}{{{body}}}" if not pairs or draw(st.booleans()) else body
    return draw(st.sampled_from(["", "\ufeff"])) + text.replace("\n", draw(st.sampled_from(["\n", "\r\n"])))


def edited(text, changes, syntax="hjson"):
    return with_values(
        parse("file", text, "utf-8", syntax), {(key,): size for key, size in changes.items()}
    ).text


def is_subsequence(short, long):
    rest = iter(long)
    return all(character in rest for character in short)


@given(hjson_files(), edits)
def test_hjson_itself_sees_a_change_in_the_asked_keys_only(text, changes):
    before, after = hjson.loads(text), edited(text, changes)
    assert dict(hjson.loads(after)) == dict(before) | changes
    if not changes.keys() & before.keys():
        assert is_subsequence(text, after)


plain_data = st.dictionaries(
    st.sampled_from([*KEYS, "a", "b"]),
    st.integers(1, 9) | st.sampled_from(["auto", None, {"train_batch_size": 2}, [1]]),
)


@given(plain_data, edits, st.sampled_from([None, 0, 2, "\t"]), st.sampled_from([(",", ":"), (", ", ": ")]))
def test_strict_json_stays_strict(data, changes, indent, separators):
    assert (
        json.loads(edited(json.dumps(data, indent=indent, separators=separators), changes)) == data | changes
    )


@given(plain_data, edits, st.sampled_from([True, False, None]), st.booleans())
def test_pyyaml_itself_sees_a_change_in_the_asked_keys_only(data, changes, is_flow, has_start):
    text = yaml.safe_dump(
        json.loads(json.dumps(data)), default_flow_style=is_flow, explicit_start=has_start, width=30
    )
    assert yaml.safe_load(edited(text, changes, "yaml")) == data | changes


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ('{"a": 5e8,  "train_batch_size" :\t16 , }', '{"a": 5e8,  "train_batch_size" :\t1000 , }'),
        ('{"train_batch_size": 1e3}', '{"train_batch_size": 1e3}'),
        (
            '{\n "train_batch_size": GBS, // mine\n "a": 1\n}',
            '{\n "train_batch_size": 1000, // mine\n "a": 1\n}',
        ),
        ('{\r\n\t"a": 1\r\n}', '{\r\n\t"train_batch_size": 1000,\r\n\t"a": 1\r\n}'),
    ],
)
def test_no_other_byte_changes(before, after):
    assert edited(before, {"train_batch_size": 1000}) == after


def test_a_yaml_alias_is_replaced_and_a_shared_anchor_is_refused():
    assert edited("a: &n 4\ntrain_batch_size: *n\n", {KEYS[0]: 8}, "yaml") == "a: &n 4\ntrain_batch_size: 8\n"
    assert edited("train_batch_size: &n 4 # c\n", {KEYS[0]: 8}, "yaml") == "train_batch_size: &n 8 # c\n"
    with pytest.raises(DsbatchError, match="Set it to 8 by hand"):
        edited("train_batch_size: &n 4\na: *n\n", {KEYS[0]: 8}, "yaml")
