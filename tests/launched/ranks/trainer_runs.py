"""Making a Trainer on ranks that have joined, and training it with the monitor or without."""

import os
import warnings

import transformers
from accelerate.state import AcceleratorState, GradientState
from deepspeed.accelerator import get_accelerator
from deepspeed.utils import safe_get_full_fp32_param
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

import dsbatch


def made(folder, job, stage, name, arguments=()):
    """A `stage` of None is a job without DeepSpeed."""
    AcceleratorState._reset_state(True)
    GradientState._reset_state()
    unset_hf_deepspeed_config()
    os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)
    sizes = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"
    zero = {"stage": stage, "reduce_bucket_size": 5000, "stage3_param_persistence_threshold": 20}
    precision = {"bf16": {"enabled": bool(dict(arguments).get("bf16"))}}
    common = {
        "output_dir": str(folder / name),
        "deepspeed": dict.fromkeys(sizes, "auto") | {"zero_optimization": zero} | precision,
        "per_device_train_batch_size": 3,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 1,
        "optim": "sgd",  # Adam would hide a wrong gradient scale, and so would clipping at every step.
        "learning_rate": 0.1,
        "max_grad_norm": 2.0,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": get_accelerator().device_name() == "cpu",
    }
    if stage is None:
        del common["deepspeed"]
    trainer = job(common | dict(arguments))
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def weights_of(model):
    def whole(parameter):
        gathered = safe_get_full_fp32_param(parameter)
        return (parameter.detach() if gathered is None else gathered).to("cpu", copy=True)

    return {name: whole(parameter) for name, parameter in model.named_parameters() if parameter.requires_grad}


def trained(trainer, *, monitored, resume=None, **settings):
    monitor = monitored and dsbatch.attach_trainer(trainer, **settings)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.train(resume_from_checkpoint=resume)
    return {
        "weights": weights_of(trainer.model),
        "logs": trainer.state.log_history[:-1],
        "summary": monitor and monitor.summary(),
        "warnings": [str(each.message) for each in caught if "dsbatch" in each.filename],
    }
