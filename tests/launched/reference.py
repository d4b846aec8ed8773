"""The outside truth: one process of plain PyTorch."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import default_collate

from dsbatch.data.batches import on_device
from dsbatch.data.sampling import epoch_order
from dsbatch.models.calling import call
from dsbatch.models.precision import use_exact_fp32


def make_exact():
    torch.set_num_threads(1)
    use_exact_fp32()


def train_plainly(model, dataset, config, steps, micro_batch=None, device="cpu", loss_fn=cross_entropy):
    """Train `model` as `config` says. Returns each step's loss, gradient norm and learning rate."""
    make_exact()
    model.to(device).train()
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.eval()
    params = {key: value for key, value in config["optimizer"]["params"].items() if key != "torch_adam"}
    optimizer = getattr(torch.optim, config["optimizer"]["type"])(model.parameters(), **params)
    schedule = config.get("scheduler", {"type": "StepLR", "params": {"step_size": 10**9}})
    scheduler = getattr(torch.optim.lr_scheduler, schedule["type"])(optimizer, **schedule["params"])
    orders = (
        torch.tensor(epoch_order(len(dataset), config["dsbatch"].get("seed", 0), n)) for n in range(steps)
    )
    batches = [batch for order in orders for batch in order.split(config["train_batch_size"])][:steps]

    history = []
    for batch in batches:
        total = 0.0
        for part in batch.split(micro_batch or len(batch)):
            inputs, targets = default_collate([dataset[index] for index in part.tolist()])
            for norm in (each for each in model.modules() if isinstance(each, nn.BatchNorm1d)):
                norm.train(len(part) > 1)  # It has no statistics of one sample.
            outputs = call(model, on_device(inputs, device, torch.float32))
            loss = loss_fn(outputs, targets.to(device)) * len(part) / len(batch)
            loss.backward()
            total += loss.item()
        norm = nn.utils.clip_grad_norm_(model.parameters(), config["gradient_clipping"] or float("inf"))
        history.append((total, norm.item(), scheduler.get_last_lr()[0]))
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    model.cpu()
    return map(list, zip(*history, strict=True))


def plain_accuracy(model, dataset):
    inputs, targets = default_collate([dataset[index] for index in range(len(dataset))])
    with torch.no_grad():
        return (model.eval()(inputs).argmax(1) == targets).sum().item() / len(dataset)


def largest_difference(ours, theirs):
    assert ours.keys() == theirs.keys()
    return max((ours[key] - theirs[key]).abs().max().item() for key in ours)
