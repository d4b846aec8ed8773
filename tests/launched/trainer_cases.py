"""Ranks that train each case with the unmodified Trainer and with the monitor: `FOLDER [CASE...]`."""

import os
import sys
import warnings
from functools import partial
from pathlib import Path

from dsbatch.runtime.entry import joined

folder, wanted = Path(sys.argv[1]), sys.argv[2:]

with joined():
    import torch
    import transformers
    from accelerate.state import AcceleratorState, GradientState
    from deepspeed.accelerator import get_accelerator
    from deepspeed.utils import safe_get_full_fp32_param
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    import dsbatch
    from dsbatch.errors import DsbatchError
    from tests.launched import trainer_jobs as jobs

    RANK = torch.distributed.get_rank()
    DPO = jobs.TrlJob("DPO")
    CASES = {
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
        "sample mean": (partial(jobs.causal, kind=jobs.SampleMeanTrainer), 2, {}),
        "token mean": (partial(jobs.causal, kind=jobs.TokenMeanTrainer), 2, {}),
        "negatives": (partial(jobs.causal, kind=jobs.ContrastiveTrainer), 2, {}),
        "classifier": (jobs.classifier, 2, {}),
        "masked": (jobs.masked, 1, {}),
        "masked with a seed": (partial(jobs.masked, seed=1), 1, {}),
        "SFT": (jobs.TrlJob("SFT"), 2, {}),
        "DPO": (DPO, 3, {}),
        "reward": (jobs.TrlJob("Reward"), 1, {}),
    }
    WITH_AN_OOM = "ZeRO 0", "ZeRO 2", "ZeRO 3", "DPO", "token mean"

    def made(job, stage, name, arguments=()):
        AcceleratorState._reset_state(True)
        GradientState._reset_state()
        unset_hf_deepspeed_config()
        os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)
        sizes = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"
        zero = {"stage": stage, "reduce_bucket_size": 5000, "stage3_param_persistence_threshold": 20}
        common = {
            "output_dir": str(folder / name),
            "deepspeed": dict.fromkeys(sizes, "auto") | {"zero_optimization": zero},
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
        trainer = job(common | dict(arguments))
        trainer.remove_callback(transformers.PrinterCallback)
        return trainer

    def trained(trainer, *, monitored, resume=None, **settings):
        monitor = monitored and dsbatch.attach_trainer(trainer, **settings)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainer.train(resume_from_checkpoint=resume)
        weights = {
            name: each.detach().clone()
            if (whole := safe_get_full_fp32_param(each)) is None
            else whole.clone()
            for name, each in trainer.model.named_parameters()
            if each.requires_grad
        }
        return {
            "weights": weights,
            "logs": trainer.state.log_history[:-1],
            "summary": monitor and monitor.summary(),
            "warnings": [str(each.message) for each in caught if "dsbatch" in each.filename],
        }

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
        runs["monitored"] = trained(made(job, stage, name, arguments), monitored=True, max_tokens=cap)
        if name in WITH_AN_OOM:
            runs["replayed"] = trained(
                failing_once(made(job, stage, f"{name} OOM", arguments)), monitored=True
            )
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

    todo = {name: partial(compared, name, *case) for name, case in CASES.items()}
    todo |= {"resumed": resumed, "refusals": refusals}
    results = {name: todo[name]() for name in wanted or todo}
    if RANK == 0:
        torch.save(results, folder / "results.pt")
