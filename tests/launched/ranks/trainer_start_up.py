"""The case of test_trainer_start_up.py: which settings the real Trainer refuses under DeepSpeed."""

import sys
from copy import deepcopy

import transformers
from accelerate.state import AcceleratorState
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from tests.launched import trainer_jobs as jobs


def scheduled(**parameters):
    return {"scheduler": {"type": "WarmupDecayLR", "params": parameters}}


BEST_AT_END = {"load_best_model_at_end": True, "eval_strategy": "epoch", "save_strategy": "epoch"}
START_UPS = [
    ({"max_steps": 900}, scheduled(total_num_steps=5000)),
    ({"max_steps": 900, "warmup_steps": 30}, scheduled(total_num_steps=900, warmup_num_steps=30)),
    ({"max_steps": 900, "warmup_steps": 30}, scheduled(total_num_steps="auto", warmup_num_steps=100)),
    ({"max_steps": 900, "warmup_steps": 0.1}, scheduled(total_num_steps=900, warmup_num_steps=90)),
    ({"max_steps": 900, "warmup_steps": 0.1}, scheduled(total_num_steps=900, warmup_num_steps=30)),
    (
        {"adam_beta1": 0.9, "adam_beta2": 0.95},
        {"optimizer": {"type": "AdamW", "params": {"torch_adam": True, "betas": [0.9, 0.999]}}},
    ),
    (
        {"adam_beta1": 0.9, "adam_beta2": 0.95},
        {"optimizer": {"type": "AdamW", "params": {"torch_adam": True, "betas": [0.9, 0.95]}}},
    ),
    (BEST_AT_END | {"save_only_model": True}, {}),
    (BEST_AT_END, {}),
    ({"auto_find_batch_size": True}, {"zero_optimization": {"stage": 3}}),
    ({"auto_find_batch_size": True}, {}),
]


class Started(Exception):
    pass


class StopAtTheStart(transformers.TrainerCallback):
    def on_train_begin(self, *_, **__):
        raise Started


def is_refused(settings, config):
    AcceleratorState._reset_state()
    unset_hf_deepspeed_config()
    arguments = {"output_dir": sys.argv[-1], "use_cpu": True, "report_to": "none", "deepspeed": config}
    try:
        arguments = transformers.TrainingArguments(**arguments, **settings)
        data = [{"input_ids": [1, 2], "labels": [1, 2]}] * 8
        transformers.Trainer(jobs.llama(), arguments, None, data, data, callbacks=[StopAtTheStart]).train()
    except Started:
        return False
    except ValueError:
        return True


def verdicts():
    base = {
        "train_micro_batch_size_per_gpu": "auto",
        "zero_optimization": {"stage": 1, "reduce_bucket_size": 1000},
    }
    return [
        (settings, base | config, is_refused(settings, deepcopy(base | config)))
        for settings, config in START_UPS
    ]


CASES = {"verdicts": verdicts}
