"""The cases of test_gpu_engines.py, on emulated GPUs of 1 GiB."""

import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest.mock import patch

import deepspeed
import torch
import transformers
from torch import distributed

import dsbatch
from dsbatch.device import collectives
from dsbatch.device.host_copies import HostCopies
from dsbatch.device.host_group import HostGroup
from dsbatch.integrations.deepspeed.startup import stop_engine
from dsbatch.job_files.job import job_for
from dsbatch.job_files.syntax.document import Document
from dsbatch.monitor import loader_steps
from dsbatch.plan import ranks as plan
from dsbatch.train.setup import prepare
from dsbatch.train.timed_steps import take_steps
from dsbatch.units import MIB
from tests.emulated_gpu import nccl
from tests.launched import harness
from tests.launched import trainer_jobs as jobs
from tests.launched.ranks import trainer_runs
from tests.models import written_for_gpus

folder = Path(sys.argv[-1])
RANK = distributed.get_rank()


def with_ballast(model):
    """On rank 1, a micro-batch of three samples does not fit, and one of two does."""

    def allocate(_, inputs, __):
        torch.empty(RANK * len(inputs[0]) * 350 * MIB, dtype=torch.uint8, device=inputs[0].device)

    model.lm_head.register_forward_hook(allocate)
    return model


def on_host(weights):
    return {name: weight.float().cpu() for name, weight in weights.items()}


class ReadsItsInputs(transformers.Trainer):
    devices = set()  # noqa: RUF012

    def training_step(self, model, inputs, num_items_in_batch=None):
        self.devices.add(inputs["input_ids"].device.type)
        return super().training_step(model, inputs, num_items_in_batch)


def trainer_in_bf16(stage):
    start = jobs.llama().bfloat16() if stage else jobs.llama()
    runs = {"start": {"weights": on_host(start.state_dict())}}
    for name in ("plain", "monitored"):
        trainer = trainer_runs.made(folder, jobs.causal, stage, f"{name} {stage}", {"bf16": True})
        if name == "monitored":
            with_ballast(trainer.model)
        nccl.issued.clear()
        run = trainer_runs.trained(trainer, monitored=name == "monitored")
        runs[name] = run | {"weights": on_host(run["weights"]), "over_nccl": dict(nccl.issued)}
    return runs


def trainer_subclass():
    """Its first step has the highest peak."""

    def allocate_once(*_):
        if not trainer.state.global_step:
            torch.empty(300 * MIB, dtype=torch.uint8, device="cuda")

    job = partial(jobs.causal, kind=ReadsItsInputs)
    trainer = trainer_runs.made(folder, job, 2, "subclass", {"skip_memory_metrics": False})
    trainer.model.lm_head.register_forward_hook(allocate_once)
    dsbatch.attach_trainer(trainer, max_tokens=80)
    tracker = trainer._memory_tracker  # Its thread for the host's memory would take a whole core.
    tracker.peak_monitor_func = lambda: setattr(tracker, "cpu_mem_used_peak", 0)
    metrics = trainer.train().metrics
    return {"devices": sorted(trainer.devices), "peak_bytes": metrics["train_mem_gpu_peaked_delta"]}


def own_loss(engine, batch):
    return engine(**batch).loss


def under_autocast():
    """Each size rounds differently, as a GPU's kernels do. The graph leaves this loss open."""

    def loss_fn(engine, batch):
        with torch.autocast("cuda", torch.bfloat16):
            logits = engine(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        losses = (logits[:, 0].float() + len(logits) % 2 / 300).logsumexp(1)
        return losses.sum() / torch.ones_like(losses).sum()

    return attached(0, loss_fn=loss_fn, length_fn=jobs.label_length, max_tokens=60)


def attached(stage, *, bf16=False, ballast=False, is_monitored=True, loss_fn=own_loss, **options):
    """Two steps of four samples a rank, of uneven length."""
    model = with_ballast(jobs.llama()) if ballast else jobs.llama()
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "bf16": {"enabled": bf16},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 5000},
        "zero_allow_untested_optimizer": True,
    }
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    monitor = dsbatch.attach(
        engine,
        jobs.with_prompts(16),
        loss_fn=loss_fn,
        collate_fn=transformers.DataCollatorForSeq2Seq(jobs.tokenizer()),
        memory_budget="100%" if is_monitored else None,
        **options,
    )
    nccl.issued.clear()
    with monitor:
        steps = list(map(vars, take_steps(monitor, 2)))
    run = {"steps": steps, "over_nccl": dict(nccl.issued)}
    run["weights"] = on_host(trainer_runs.weights_of(model))
    stop_engine(engine)
    return run


def attached_in_bf16(stage):
    return {
        "start": {"weights": on_host(jobs.llama().bfloat16().state_dict())},
        "plain": attached(stage, bf16=True, is_monitored=False),
        "monitored": attached(stage, bf16=True, ballast=True),
    }


def regrouped():
    by_tokens = partial(attached, 2, length_fn=jobs.label_length, max_tokens=60)
    runs = {"plain": attached(2, is_monitored=False), "over gloo": by_tokens()}
    with ExitStack() as undo:
        undo.enter_context(patch.dict(collectives._groups, clear=True))
        undo.enter_context(patch.object(collectives, "MAX_RANKS", 1))
        undo.enter_context(
            patch.object(distributed, "ProcessGroupGloo", side_effect=RuntimeError("no route"))
        )
        return runs | {"without gloo": by_tokens()}


def planted_faults():
    """Each would pass on CPU ranks. A run gives its error, or its weights."""

    def gather_over_nccl(_, tensor):
        gathered = tensor.new_empty(2 * len(tensor))
        distributed.all_gather_into_tensor(gathered, tensor)
        return gathered

    faults = {
        "a batch on the host": patch.object(loader_steps, "on_device", lambda batch, *_: batch),
        "host data over NCCL": patch.object(HostGroup, "all_gather", gather_over_nccl),
        "an early read": patch.object(HostCopies, "wait", lambda _: None),
    }
    outcomes = {"none": attached(0, ballast=True)}
    for name, fault in faults.items():
        try:
            with fault:
                outcomes[name] = attached(0, ballast=True)
        except Exception as error:
            outcomes[name] = str(error)
    return outcomes


def prepared_job(**section):
    names = {"model": "Plain", "dataset": "data"} | section
    section = {key: f"{written_for_gpus.__name__}:{name}" for key, name in names.items()}
    job = job_for(Document("job", "", harness.job(folder / "job", max_steps=1, **section)), 2)
    return job, prepare(job)


def shardings():
    found, notes = plan._shardings(*prepared_job(), ["fp32"])
    return {"stages": [sharding.zero_stage for sharding in found], "notes": notes}


def own_pipeline():
    """The model and the example are on the host, as before `deepspeed.initialize`."""
    model, inputs = written_for_gpus.AsksIsCuda(), torch.ones(2, 6)
    layers = torch.nn.Sequential(*(spec.build() for spec in dsbatch.layer_specs(model, inputs)))
    return [module.cuda()(inputs.cuda()).detach().cpu() for module in (layers, model)]


def forgetful_loss():
    try:
        prepared_job(loss="forgetful_function")
    except dsbatch.DsbatchError as error:
        return str(error)


CASES = {
    work.__name__: work
    for work in (regrouped, under_autocast, planted_faults, shardings, own_pipeline, forgetful_loss)
}
CASES |= {f"attach {stage}": partial(attached_in_bf16, stage) for stage in (2, 3)}
CASES |= {f"Trainer {stage}": partial(trainer_in_bf16, stage) for stage in (2, 3)}
CASES["Trainer DDP"] = partial(trainer_in_bf16, None)
CASES["trainer_subclass"] = trainer_subclass
