"""The rules for TRL and accelerate, tested against their own code."""

from itertools import product
from unittest.mock import patch

import pytest
import yaml

from dsbatch.job_files.deepspeed.accelerate import refused_key_findings
from dsbatch.job_files.syntax.reading import read_document
from dsbatch.job_files.tools.options import Options
from dsbatch.job_files.tools.trainer import Trainer


def test_grpos_batches_are_judged_as_trl_judges_them(tmp_path):
    config = pytest.importorskip("trl").GRPOConfig
    others = [
        {},
        {"steps_per_generation": 4},
        {"generation_batch_size": 24},
        {"steps_per_generation": 4, "generation_batch_size": 24},
        {"eval_strategy": "steps", "per_device_eval_batch_size": 2},
    ]
    for gpus, micro, steps, group, more in product((1, 3, 8), (1, 2), (1, 3), (1, 4, 6), others):
        data = more | {
            "per_device_train_batch_size": micro,
            "gradient_accumulation_steps": steps,
            "num_generations": group,
        }
        try:
            with patch.object(config, "world_size", gpus):
                config(output_dir=str(tmp_path), bf16=False, use_cpu=True, **data)
            is_refused = False
        except ValueError:
            is_refused = True
        found = [each for rule in Trainer().rules() for each in rule(Options(data, {}, gpus))]
        assert bool(found) == is_refused, (gpus, data)


@pytest.mark.parametrize(
    "key",
    [
        "gradient_accumulation_steps",
        "gradient_clipping",
        "zero_stage",
        "offload_optimizer_device",
        "offload_param_nvme_path",
        "zero3_save_16bit_model",
        "zero3_init_flag",
        "deepspeed_multinode_launcher",
    ],
)
def test_the_keys_that_accelerate_refuses_beside_a_config_file(write, monkeypatch, key):
    plugin = pytest.importorskip("accelerate").DeepSpeedPlugin
    data = {"distributed_type": "DEEPSPEED", "deepspeed_config": {"deepspeed_config_file": "ds.json", key: 1}}
    monkeypatch.setenv("ACCELERATE_CONFIG_DS_FIELDS", ",".join(data["deepspeed_config"]))
    try:
        plugin._deepspeed_config_checks(None)
        is_refused = False
    except ValueError:
        is_refused = True
    document = read_document(str(write(yaml.safe_dump(data), "accelerate.yaml")))
    assert any(refused_key_findings(document)) == is_refused
