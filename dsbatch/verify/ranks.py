"""The ranks' part of `dsbatch verify`: a few real steps across a resize, with the weights after each."""

from pathlib import Path

import torch
from deepspeed import comm
from torch import distributed

from dsbatch.batch import micro_batch_choices
from dsbatch.data.batches import full_steps
from dsbatch.integrations.deepspeed.backends import clipping_off
from dsbatch.integrations.deepspeed.state import EngineState
from dsbatch.job_files.job import Job
from dsbatch.models.dropout import WithoutDropout, zero_rates
from dsbatch.models.layers import layers_of
from dsbatch.models.precision import use_exact_fp32
from dsbatch.train.auto_layout import choose_layout
from dsbatch.train.norm_group import with_norm_group
from dsbatch.train.setup import build_engine, prepare
from dsbatch.train.timed_steps import take_steps


def run(job: Job, folder: Path, steps: int, loss_kind: str) -> None:
    """Writes `weights-STEP-RANK.pt` from each stage, and `run.pt`."""
    job, prepared = with_norm_group(job, prepare(job))
    job = choose_layout(job, prepared).job
    built = build_engine(job, prepared, is_real=False)
    engine, rank = built.engine, distributed.get_rank()
    zero_rates(engine.module)
    use_exact_fp32()
    dataset = full_steps(prepared.train_set, steps * job.sizes.global_batch, job.seed)
    monitor = built.attach(dataset, shuffle=False, seed=job.seed, loss_kind=loss_kind)
    state, first = EngineState(engine), getattr(engine.module, "_local_start", 0)

    def save(done: int) -> None:
        weights = {}
        for index, layer in enumerate(layers_of(engine.module), start=first):
            for name, value in layer.unsplit_state().items():
                if isinstance(value, torch.Tensor):
                    weights[index, name] = state.read(value)["value"]
        if comm.get_rank(engine.data_parallel_group) == 0:
            torch.save(weights, folder / f"weights-{done}-{rank}.pt")

    save(0)
    records = []
    for number in range(steps):
        if number == 1:
            monitor.resize(micro_batch=_another_size(job, prepared.least_micro_batch))
        with WithoutDropout(), clipping_off(engine, number == 0):
            records += [vars(step) for step in take_steps(monitor, 1)]
        save(number + 1)
    if rank == 0:
        about = {
            "cuts": job.cuts or [],
            "batch_norm_group": job.batch_norm_group,
            "threads": torch.get_num_threads(),
            "clipping": engine.gradient_clipping(),
            "counts": list(map(tuple, monitor.loss_counts)),
        }
        torch.save({"steps": records, **about}, folder / "run.pt")


def _another_size(job: Job, least: int) -> int:
    """The micro-batch to resize to: preferably a smaller one, which is sure to fit.

    A larger one is preferred if BatchNorm would see fewer than four samples, because that magnifies rounding
    errors.
    """
    own = job.sizes.micro_batch
    sizes = micro_batch_choices(job.sizes.per_rank, least, multiple_of=job.batch_norm_group or 1)
    smaller, larger = [size for size in sizes if size < own][-1:], [size for size in sizes if size > own][:1]
    is_tiny = least > 1 and smaller < [4] and not job.batch_norm_group
    return [*(larger if is_tiny else []), *smaller, *larger, own][0]
