"""The schema against the installed DeepSpeed. After an upgrade, run scripts/update_schema.py."""

import copy
from importlib.metadata import version

import pytest
from packaging.version import Version

from dsbatch.job_files.deepspeed.checking import check_content
from dsbatch.job_files.deepspeed.schema import schema
from dsbatch.job_files.syntax.document import Document, lookup
from tests.oracle import deepspeed_sizes

pytestmark = pytest.mark.skipif(
    Version(version("deepspeed")) < Version(schema()["x-deepspeed"]["unchanged_since"]),
    reason="the schema is that of a later DeepSpeed",
)

VALUES = [True, False, 0, 1, 3, -1, 0.5, "2", "1e3", "true", "cpu", "auto", "lots", None, [], {}]
BASES = [
    {},
    {"fp16": {"enabled": True}, "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}},
]
# Experimental sections whose own rules are left to --deep.
OPEN = {"reflow", "zenflow", "leaf_module"}


def key_paths(rule, path):
    for key, inner in rule.get("properties", {}).items():
        if key not in OPEN:
            yield (*path, key)
            yield from key_paths(inner, (*path, key))


def rule_path(path):
    return [*(word for key in path for word in ("properties", key)), "type"]


def test_the_schema_has_the_installed_deepspeeds_keys():
    from scripts.update_schema import updated

    assert updated()["properties"] == schema()["properties"]


@pytest.mark.parametrize("section", ["fp16", "bf16", "zero_optimization"])
@pytest.mark.parametrize("base", BASES, ids=["bare", "offloaded"])
def test_each_value_of_each_key_gets_deepspeeds_verdict(section, base, monkeypatch):
    monkeypatch.setattr("dsbatch.job_files.deepspeed.schema._level_by_version", lambda: "error")
    differing = []
    for path in [*key_paths(schema()["properties"][section], (section,)), (section, "unknown")]:
        for value in VALUES:
            config = inner = {"train_batch_size": 1} | copy.deepcopy(base)
            for key in path[:-1]:
                inner = inner.setdefault(key, {})
            inner[path[-1]] = value
            ours = any(finding.level == "error" for finding in check_content(Document("", "", config))[1])
            if isinstance(value, bool) and ours and "boolean" not in str(lookup(schema(), *rule_path(path))):
                continue  # DeepSpeed takes true for a number. We are stricter.
            if ours != (deepspeed_sizes(config, 1) is None):
                differing.append((path, value, ours))
    assert not differing
