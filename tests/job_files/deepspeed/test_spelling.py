"""A misspelling is a warning if DeepSpeed starts with it, and an error if it does not."""

import inspect
import json

import pytest
import torch
from deepspeed.runtime import lr_schedules
from deepspeed.runtime.config import DEEPSPEED_OPTIMIZERS, DeepSpeedConfig

from dsbatch.errors import UnreadableError
from dsbatch.job_files.deepspeed import known_names
from dsbatch.job_files.deepspeed.schema import schema
from dsbatch.job_files.deepspeed.spelling import spelling_findings
from dsbatch.job_files.syntax.hjson_syntax import parse_hjson
from dsbatch.job_files.syntax.reading import read_document, templates
from tests.oracle import deepspeed_sizes

BATCH = {"train_batch_size": 8}


def findings(config):
    return list(spelling_findings(parse_hjson("ds.json", json.dumps(BATCH | config)), None))


@pytest.mark.parametrize(
    ("config", "level", "meant"),
    [
        ({"zero_optimisation": {"stage": 2}}, "warning", "zero_optimization"),
        ({"gradient_cliping": 1.0}, "warning", "gradient_clipping"),
        ({"BF16": {"enabled": True}}, "warning", "bf16"),
        ({"pf16": {"enabled": True}}, "warning", "fp16"),
        ({"optimiser": {"type": "Adam"}}, "warning", "optimizer"),
        ({"optimizer": {"type": "Adam", "parms": {}}}, "warning", "params"),
        ({"activation_checkpointing": {"cpu_checkpointng": True}}, "warning", "cpu_checkpointing"),
        ({"comms_logger": {"enabeld": True}}, "error", "enabled"),
        ({"hybrid_engine": {"max_out_token": 8}}, "error", "max_out_tokens"),
        ({"timers": {"throughput": {"synchronised": True}}}, "error", "synchronized"),
        ({"communication_data_type": "float16"}, "error", "fp16"),
    ],
)
def test_a_key_is_named_at_the_level_of_deepspeeds_verdict(config, level, meant):
    [finding] = findings(config)
    assert finding.level == level and meant in finding.fix
    assert (deepspeed_sizes(BATCH | config, 1) is None) == (level == "error")


@pytest.mark.parametrize(
    ("config", "level", "meant"),
    [
        ({"optimizer": {"type": "AdamWW"}}, "error", '"AdamW"?'),
        ({"optimizer": {"type": "sgd"}}, "error", '"SGD"?'),
        ({"optimizer": {"type": "AdamW", "params": {"weight_decy": 0.1}}}, "error", '"weight_decay"?'),
        ({"scheduler": {"type": "WarmupLr"}}, "error", '"WarmupLR"?'),
        ({"scheduler": {"type": "WarmupLR", "params": {"warmup_num_step": 9}}}, "error", "warmup_num_steps"),
        ({"scheduler": {"type": "WarmupLR", "params": {"warmup_type": "liner"}}}, "warning", '"linear"'),
        ({"optimizer": {"type": "adamw_kahan"}}, "warning", "Use one of: Adam"),
        ({"optimizer": {"type": "adamw_kahan"}, "dsbatch": {}}, "error", "Use one of: Adam"),
    ],
)
def test_an_optimizer_or_a_scheduler_that_deepspeed_cannot_build(config, level, meant):
    [finding] = findings(config)
    assert finding.level == level and meant in finding.fix


def test_a_scripts_own_keys_pass():
    own = {"_fp16": {}, "fp8": {}, "checkpoint_dir": "a", "optimizer_type": "b", "steps_per_epoch": 9}
    assert not findings(own | {"optimizer": {"type": "ADAMW"}, "scheduler": {"type": "StepLR"}})


def test_the_templates_pass():
    assert not [name for name in templates() if list(spelling_findings(read_document(name), None))]


def test_real_configs_get_no_finding_but_about_their_batch_keys(shared):
    for file in (shared / "configs").glob("*.json"):
        try:
            document = read_document(str(file))
        except UnreadableError:
            continue
        assert all("batch" in "".join(finding.path) for finding in spelling_findings(document, None)), file


class Recording(dict):
    """A section that notes the keys that are looked up."""

    def __init__(self, content):
        super().__init__(content)
        self.asked = set()

    def get(self, key, default=None):
        self.asked.add(key)
        return super().get(key, default)

    def __contains__(self, key):
        self.asked.add(key)
        return super().__contains__(key)


def test_every_key_that_deepspeed_looks_up_is_known():
    sections = {path[0]: Recording({}) for path in known_names.LENIENT_SECTIONS}
    config = Recording(BATCH | sections)
    DeepSpeedConfig(config)
    assert "gradient_clipping" in config.asked
    assert config.asked <= {*known_names.SETTINGS, *known_names.SECTIONS, *schema()["properties"]}
    for name, section in sections.items():
        assert section.asked <= set(known_names.LENIENT_SECTIONS[name,])


def test_the_optimizers_and_schedulers_are_those_installed():
    assert set(map(str.lower, known_names.OWN_OPTIMIZERS)) == set(DEEPSPEED_OPTIMIZERS)
    of_torch = {name for name in dir(torch.optim) if name[0].isupper()} - {"Optimizer"}
    assert of_torch <= {*known_names.OWN_OPTIMIZERS, *known_names.TORCH_OPTIMIZERS}
    assert all(hasattr(torch.optim.lr_scheduler, name) for name in known_names.TORCH_SCHEDULERS)
    for name in lr_schedules.VALID_LR_SCHEDULES:
        parameters = inspect.signature(getattr(lr_schedules, name)).parameters
        assert set(parameters) == {"optimizer", *known_names.OWN_SCHEDULERS[name]}
