"""The cases of test_attach_trainer.py, each trained with the unmodified Trainer and with the monitor."""

import os
import sys
from functools import partial
from pathlib import Path

import torch

import dsbatch
from dsbatch.errors import DsbatchError
from tests.launched import media_jobs
from tests.launched import trainer_jobs as jobs
from tests.launched.ranks import trainer_runs
from tests.launched.ranks.trainer_runs import trained

folder = Path(sys.argv[-1])
made = partial(trainer_runs.made, folder)

RANK = torch.distributed.get_rank()
DPO = jobs.TrlJob("DPO")
GRPO = jobs.TrlJob("GRPO")
GENERATING = {"num_generations": 3, "max_completion_length": 12, "max_steps": 4}
LONE_SAMPLES = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 6, "num_train_epochs": 2}


class Normalising(torch.nn.BatchNorm1d):
    """It also uses its running mean, which DDP takes from rank 0 at the start of each step."""

    def forward(self, value):
        return super().forward(value.mT).mT + self.running_mean.clone()


def with_buffers():
    model = jobs.llama()
    model.model.norm = Normalising(16)
    model.unused = torch.nn.Linear(2, 2)
    return model


def evaluated_first(arguments):
    trainer = jobs.causal(arguments)
    trainer.evaluate()
    return trainer


def with_temperature(arguments):
    """The optimizer has a weight that is not in the model."""
    trainer = jobs.causal(arguments)
    temperature = torch.nn.Parameter(torch.ones((), device=trainer.args.device))

    def loss(outputs, labels, num_items_in_batch):
        logits = (outputs.logits / temperature)[:, :-1].mT
        return torch.nn.functional.cross_entropy(logits, labels[:, 1:], reduction="sum") / num_items_in_batch

    trainer.compute_loss_func = loss
    trainer.optimizer = torch.optim.SGD([*trainer.model.parameters(), temperature], 0.1)
    trainer.optimizer.register_step_post_hook(lambda *_: setattr(temperature, "grad", None))
    return trainer


def replayed_temperature():
    plain = trained(made(with_temperature, None, "plain"), monitored=False)
    trainer = failing_once(made(with_temperature, None, "temperature"), step=0, rank=0)
    return trained(trainer, monitored=True), plain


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
    "DPO precomputed": (DPO, None, {"precompute_ref_log_probs": True}),
    "reward": (jobs.TrlJob("Reward"), 1, {}),
    "DDP": (jobs.causal, None, {"num_train_epochs": 2, "optim": "adamw_torch", "learning_rate": 1e-3}),
    "DDP classifier": (jobs.classifier, None, {"ddp_find_unused_parameters": False}),
    "DDP with buffers": (partial(jobs.causal, model=with_buffers), None, {"weight_decay": 0.1}),
    "own backward": (partial(jobs.causal, kind=jobs.OwnBackwardTrainer), None, {}),
    "evaluated first": (evaluated_first, None, {}),
    "LLaVA": (media_jobs.llava, 3, {}),
    "Qwen2-VL": (media_jobs.qwen2_vl, 2, {}),
    "ViT": (media_jobs.vit, 1, {}),
    "KTO": (jobs.TrlJob("KTO"), 2, {}),
    "ORPO": (jobs.TrlJob("ORPO"), None, {}),
    "experts": (jobs.TrlJob("SFT", model=jobs.experts), 2, {}),
    "GRPO": (GRPO, 2, GENERATING),
    "GRPO by sample": (GRPO, None, GENERATING | {"loss_type": "grpo", "num_iterations": 2}),
    "GRPO by token": (GRPO, 0, GENERATING | {"loss_type": "bnpo", "steps_per_generation": 1}),
    "RLOO": (jobs.TrlJob("RLOO"), None, GENERATING | {"beta": 0}),
}
ONLY_AS_LOADED = "KTO", "ORPO", "experts", "GRPO by token"
WITH_AN_OOM = "ZeRO 0", "ZeRO 2", "ZeRO 3", "DPO", "token mean", "DDP", "GRPO", "KTO", "ORPO"


def failing_once(trainer, step, rank=1):
    """The rank runs out of memory in that step's first backward pass."""
    os.environ["FAILING_STEP"] = str(step if rank == RANK else None)  # A replay may restore a variable.

    def fail(_):
        if os.environ["FAILING_STEP"] == str(trainer.state.global_step):
            os.environ["FAILING_STEP"] = "None"
            raise torch.OutOfMemoryError("out of memory")

    def on_output(_, __, output):
        if output.requires_grad:
            output.register_hook(fail)

    decoder = trainer.model.model  # A hook inside a layer would keep its checkpointing as it is.
    (decoder.norm if step else decoder.layers[0].mlp).register_forward_hook(on_output)
    return trainer


def compared(name, job, stage, arguments):
    runs = {"plain": trained(made(job, stage, "plain", arguments), monitored=False)}
    cap = 200 if isinstance(job, jobs.TrlJob) else 80
    settings = {"max_tokens": {"ViT": 400, "LLaVA": 60, "Qwen2-VL": 60}.get(name, 60 if job is GRPO else cap)}
    speedups = {"speedups": ["checkpointing"]} if name in ONLY_AS_LOADED else {}
    settings |= speedups
    runs["monitored"] = trained(made(job, stage, name, arguments), monitored=True, **settings)
    if name in WITH_AN_OOM:
        # A job that cannot be regrouped is replayed once it has had room to recompute fewer layers.
        trainer = failing_once(made(job, stage, f"{name} OOM", arguments), step=int(bool(speedups)))
        runs["replayed"] = trained(trainer, monitored=True, **speedups)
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


def lone_sample():
    def fail(*_):
        if trainer.state.global_step == 2:
            raise torch.OutOfMemoryError("out of memory")

    trainer = made(jobs.causal, None, "lone sample")
    trainer.model.model.norm.register_forward_hook(fail)
    try:
        trained(trainer, monitored=True)
    except DsbatchError as error:
        return str(error)


def refusal(trainer):
    try:
        dsbatch.attach_trainer(trainer)
    except DsbatchError as error:
        return str(error)


def refusals():
    lightning = type("Trainer", (), {"__module__": "lightning.pytorch.trainer.trainer"})
    sizes = {"train_micro_batch_size_per_gpu": "auto", "zero_optimization": {"stage": 1}}
    found = {
        name: refusal(made(jobs.causal, 0, "refused", {"deepspeed": config}))
        for name, config in [
            ("sequence", sizes | {"sequence_parallel_size": 2}),
            ("tensor", sizes | {"tensor_parallel": {"autotp_size": 2}}),
        ]
    }
    trainer = made(jobs.causal, 0, "refused")
    found["once"] = refusal(trainer) or refusal(trainer)
    trainer.args._n_gpu = 2
    found["DataParallel"] = refusal(trainer)
    trainer.is_distributed_loading_by_transformers = True
    found["distributed_config"] = refusal(trainer)
    trainer.args.fsdp = ["full_shard"]
    return found | {
        "FSDP": refusal(trainer),
        "Lightning's Trainer": refusal(lightning()),
        "takes a transformers.Trainer": refusal(trainer.model),
    }


CASES = {name: partial(compared, name, *job) for name, job in JOBS.items()}
CASES |= {"resumed": resumed, "refusals": refusals, "lone sample": lone_sample}
CASES["temperature"] = replayed_temperature
