"""The cases of test_attach_trainer.py, each trained with the unmodified Trainer and with the monitor."""

import sys
from functools import partial
from pathlib import Path

import torch

import dsbatch
from dsbatch.errors import DsbatchError
from tests.launched import trainer_jobs as jobs
from tests.launched.ranks import trainer_runs
from tests.launched.ranks.trainer_runs import trained

folder = Path(sys.argv[-1])
made = partial(trainer_runs.made, folder)

RANK = torch.distributed.get_rank()
DPO = jobs.TrlJob("DPO")
LONE_SAMPLES = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 6, "num_train_epochs": 2}
JOBS = {
    # The job, the ZeRO stage, and the Trainer's arguments.
    **{f"ZeRO {stage}": (jobs.causal, stage, {"num_train_epochs": 2}) for stage in range(4)},
    "too small": (  # The first trial of a larger budget is in the fourth step.
        jobs.causal,
        2,
        {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "num_train_epochs": 2},
    ),
    "one batch": (jobs.causal, 2, {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 1}),
    "own counts": (jobs.causal, 1, {"average_tokens_across_devices": False}),
    "evaluation": (jobs.causal, 3, {"eval_strategy": "steps", "eval_steps": 1}),
    "workers": (jobs.causal, 1, {"dataloader_num_workers": 1}),
    "rebalanced": (jobs.causal, 2, {"train_sampling_strategy": "batch_rebalance"}),
    "checkpointing": (jobs.causal, 3, {"gradient_checkpointing": True}),
    "LoRA": (jobs.lora, 3, {}),
    "flattened": (jobs.flattened, 2, {}),
    "stream": (jobs.stream, 2, {}),
    "dispatched stream": (jobs.dispatched_stream, 2, {}),
    "label smoothing": (jobs.causal, 0, {"label_smoothing_factor": 0.1}),
    "sample mean": (partial(jobs.causal, kind=jobs.SampleMeanTrainer), 2, {}),
    "token mean": (partial(jobs.causal, kind=jobs.TokenMeanTrainer), 2, {}),
    "negatives": (partial(jobs.causal, kind=jobs.ContrastiveTrainer), 2, {}),
    "classifier": (jobs.classifier, 2, {}),
    "T5": (jobs.t5, 1, LONE_SAMPLES),
    "Whisper": (jobs.whisper, 0, LONE_SAMPLES | {"remove_unused_columns": False}),
    "tagger": (jobs.tagger, 0, LONE_SAMPLES),
    "regression": (jobs.regression, 0, {}),
    "masked": (jobs.masked, 1, {}),
    "masked with a seed": (partial(jobs.masked, seed=1), 1, {}),
    "SFT": (jobs.TrlJob("SFT"), 2, {}),
    "SFT subclass": (jobs.TrlJob("SFT", jobs.calling_super), 0, {}),
    "SFT with a term": (jobs.TrlJob("SFT", jobs.with_a_term), 0, {}),
    "DPO with sft": (DPO, 0, {"loss_type": ["sigmoid", "sft"]}),
    "DPO": (DPO, 3, {}),
    "reward": (jobs.TrlJob("Reward"), 1, {}),
}
WITH_AN_OOM = "ZeRO 0", "ZeRO 2", "ZeRO 3", "DPO", "token mean"


def failing_once(trainer):
    """Rank 1 runs out of memory in the first backward pass."""
    steps = {0} if RANK == 1 else set()

    def fail(_):
        if trainer.state.global_step in steps:
            steps.clear()
            raise torch.OutOfMemoryError("out of memory")

    def on_output(_, __, output):
        if output.requires_grad:
            output.register_hook(fail)

    trainer.model.model.layers[0].mlp.register_forward_hook(on_output)
    return trainer


def compared(name, job, stage, arguments):
    runs = {"plain": trained(made(job, stage, "plain", arguments), monitored=False)}
    cap = 200 if isinstance(job, jobs.TrlJob) else 80
    settings = {"max_tokens": cap, "length_fn": jobs.label_length if name == "Whisper" else None}
    runs["monitored"] = trained(made(job, stage, name, arguments), monitored=True, **settings)
    if name in WITH_AN_OOM:
        runs["replayed"] = trained(failing_once(made(job, stage, f"{name} OOM", arguments)), monitored=True)
    return runs


def resumed():
    """By whether the run that saved, and the run that resumes, have the monitor."""
    arguments, runs = {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 4}, {}
    for saves in (False, True):
        name = f"saved {saves}"
        trained(made(jobs.causal, 2, name, arguments), monitored=saves)
        trainer = made(jobs.causal, 2, name, arguments)
        runs[saves] = trained(trainer, monitored=not saves, resume=str(folder / name / "checkpoint-4"))
    trainer = made(jobs.causal, 2, name, arguments)
    trained(trainer, monitored=True, resume=str(folder / name / "checkpoint-4"))
    return runs


def refusal(trainer):
    try:
        dsbatch.attach_trainer(trainer)
    except DsbatchError as error:
        return str(error)


def refusals():
    import trl

    sizes = {"train_micro_batch_size_per_gpu": "auto", "zero_optimization": {"stage": 1}}
    found = {
        name: refusal(made(jobs.causal, 0, "refused", {"deepspeed": config}))
        for name, config in [
            ("DeepSpeed", None),
            ("sequence", sizes | {"sequence_parallel_size": 2}),
            ("tensor", sizes | {"tensor_parallel": {"autotp_size": 2}}),
        ]
    }
    trainer = made(jobs.causal, 0, "refused")
    found["once"] = refusal(trainer) or refusal(trainer)
    trainer.args.fsdp = ["full_shard"]
    return found | {
        "FSDP": refusal(trainer),
        "GRPO": refusal(object.__new__(trl.GRPOTrainer)),
        "takes a transformers.Trainer": refusal(trainer.model),
    }


CASES = {name: partial(compared, name, *job) for name, job in JOBS.items()}
CASES |= {"resumed": resumed, "refusals": refusals}
