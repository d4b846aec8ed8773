"""Test accuracy with the monitor on. Targets: 97% on MNIST, and within 2 points of plain PyTorch on CIFAR-10.

Plain PyTorch starts from the same weights and takes the same samples in each step, as one batch.
"""

import argparse
import math
import subprocess
import tempfile
from itertools import product

import torch
from torch import nn

import dsbatch
from dsbatch.data.sampling import epoch_order
from dsbatch.job_files.job import Job, job_for, read_job
from dsbatch.launching.devices import Device, Placement, place_ranks
from dsbatch.launching.launcher import launch_job
from dsbatch.models.lazy_model import LazyModel
from dsbatch.records.run import read_summary
from dsbatch.records.step_log import read_steps
from dsbatch.train.datasets.loading import load_datasets

EPOCHS = {"resnet18-mnist": 1, "resnet18-cifar10": 5, "vgg11-cifar10": 2}


def with_dsbatch(job: Job, placement: Placement) -> str:
    launch_job(job.config, ["--overwrite"], placement, subprocess.DEVNULL)
    summary, steps = read_summary(job.output_dir) or {}, read_steps(job.output_dir)
    resizes = sum(bool(step.change) for step in steps)
    return f"{summary['test_accuracy']:.2%} after {len(steps)} steps and {resizes} resizes"


def with_pytorch(job: Job, device: str) -> str:
    train, test = load_datasets(job)
    lazy_model = LazyModel.of(job, train.batch([0, 1])[0], as_layers=True)
    layers = map(lazy_model.build, range(len(lazy_model.layers)))
    model = dsbatch.build_model(job.model)
    model.load_state_dict({name: value for layer in layers for name, value in layer.unsplit_state().items()})
    model.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=job.config["optimizer"]["params"]["lr"])
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, **job.config["scheduler"]["params"])
    torch.manual_seed(job.seed)
    for epoch in range(job.epochs or 1):
        for indices in torch.tensor(epoch_order(len(train), job.seed, epoch)).split(job.sizes.global_batch):
            images, labels = train.batch(indices.tolist())
            nn.functional.cross_entropy(model(images.to(device)), labels.to(device)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), job.config["gradient_clipping"])
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
    model.eval()
    right = 0
    with torch.no_grad():
        for indices in torch.arange(len(test)).split(256):
            images, labels = test.batch(indices.tolist())
            right += int((model(images.to(device)).argmax(1).cpu() == labels).sum())
    return f"{right / len(test):.2%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", default="data")
    parser.add_argument("--only", choices=EPOCHS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--device", type=Device, default=Device.AUTO)
    arguments = parser.parse_args()
    placement = place_ranks(2, arguments.device)
    for template, seed in product([arguments.only] if arguments.only else EPOCHS, arguments.seeds):
        with tempfile.TemporaryDirectory() as folder:
            overrides = [
                f"dsbatch.data_dir={arguments.data_dir}",
                f"dsbatch.epochs={EPOCHS[template]}",
                f"dsbatch.seed={seed}",
                f"dsbatch.output_dir={folder}",
            ]
            job = job_for(read_job(template, overrides), 2)
            # At a constant rate, accuracy moves by more than 2 points from one step to the next.
            steps = EPOCHS[template] * math.ceil(len(load_datasets(job)[0]) / job.sizes.global_batch)
            job.config["scheduler"] = {"type": "CosineAnnealingLR", "params": {"T_max": steps}}
            print(f"{template}, seed {seed}, dsbatch: {with_dsbatch(job, placement)}", flush=True)
            if job.dataset == "cifar10":
                print(
                    f"{template}, seed {seed}, plain PyTorch: {with_pytorch(job, placement.kind)}", flush=True
                )


if __name__ == "__main__":
    main()
