"""The memory estimate against figures that others have published. Target: a median error of at most 4%.

Each job gets its source's optimizer and ZeRO settings, but today's model code and the Trainer's loop. dsbatch
takes no job without DeepSpeed, so those rows run its tracer on a plain PyTorch loop, and are scored apart.
"""

import argparse
import csv
import json
import re
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.memory.estimates import deepspeeds_estimate, estimate, model_folder
from dsbatch.batch import Sizes
from dsbatch.jobs.fit.workload import ALL_LINEAR, Lora, Workload
from dsbatch.launching import forks
from dsbatch.planning.fit.need import Need, need_of
from dsbatch.units import GIB


def workload_of(row: dict[str, str], model: str) -> Workload:
    lora = None
    if rank := re.match(r"r=(\d+)", row["lora"]):
        targets = tuple(f"{name}_proj" for name in "qkvo") if "q,k,v,o" in row["lora"] else ALL_LINEAR
        lora = Lora(int(rank[1]), targets, 0.1 * ("dropout 0.1" in row["lora"]))
    is_before_sdpa = re.search(r"202[23]", row["caveat"]) or "torch 1." in row["library_versions"]
    return Workload(
        model,
        int(row["length"]),
        lora,
        row["checkpointing"] == "yes",
        attention=row["attention"] or ("eager" if is_before_sdpa else None),
        precision=row["precision"].split()[0],
        optimizer="adamw_torch",
    )


def config_of(row: dict[str, str]) -> dict[str, Any]:
    zero = {
        key: json.loads(value.lower())
        for key, value in (each.split("=") for each in row["zero_settings"].split())
    }
    config = {"zero_optimization": {"stage": int(row["zero_stage"]), **zero}}
    config |= {"gradient_clipping": 0.0 if "no clipping" in row["caveat"] else 1.0}
    return (
        config
        if row["optimizer"].startswith("torch")
        else config | {"optimizer": {"type": "AdamW", "params": {}}}
    )


def plain_loop(workload: Workload, micro_batch: int) -> Need:
    import torch

    from dsbatch.estimating.allocation_log import AllocationLog
    from dsbatch.estimating.model import batch_for, build_model, load_config
    from dsbatch.estimating.placement import GPU
    from dsbatch.estimating.tracing import STEPS, traced, with_traceable_attention

    config, workload = load_config(workload, is_cached=True), with_traceable_attention(workload)
    log = AllocationLog(micro_batch, workload.seq_length, config.vocab_size)
    with traced(log, micro_batch * workload.seq_length, 0):
        model = build_model(workload, config, torch.bfloat16, is_reentrant=True).train()
        optimizer = torch.optim.AdamW(
            [each for each in model.parameters() if each.requires_grad], foreach=True
        )
        for _ in range(STEPS):
            log.begin_step()
            log.begin("forward")
            model(**batch_for(workload, config, micro_batch, GPU)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return need_of(log.trace(), micro_batch, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with published.tsv and models.json")
    folder = parser.parse_args().folder
    models = json.loads((folder / "models.json").read_text())
    errors: dict[str, list[float]] = {
        "DeepSpeed, allocated": [],
        "plain, allocated": [],
        "plain, nvidia-smi": [],
    }
    print("| job | kind | published | estimate | error | DeepSpeed's | source |")
    with tempfile.TemporaryDirectory() as scratch, (folder / "published.tsv").open() as file:
        for row in csv.DictReader(file, delimiter="\t"):
            workload = workload_of(row, model_folder(Path(scratch), models[row["model"]]["config"]))
            sizes = Sizes(int(row["micro_batch"]), int(row["accumulation"]), int(row["gpus"]))
            is_plain, theirs = row["zero_stage"] == "none", None
            if is_plain and (sizes.data_parallel > 1 or "autocast" in row["precision"]):
                allocated = need = None
            elif is_plain:
                found = forks.call("benchmarks.memory.published:plain_loop", workload, sizes.micro_batch)
                allocated, need = found.allocated_bytes, found.peak_bytes
            else:
                fit = estimate(config_of(row), workload, sizes, int(row["card_gib"] or 80) * GIB)
                allocated, need = fit.as_written.allocated_bytes[0], fit.as_written.highest_peak_bytes
                theirs = deepspeeds_estimate(fit, workload, int(row["zero_stage"]))
            ours, error = allocated if row["kind"] == "allocated" else need, ""
            if ours and row["gib"]:
                relative = ours / GIB / float(row["gib"]) - 1
                errors.setdefault(f"{'plain' if is_plain else 'DeepSpeed'}, {row['kind']}", []).append(
                    abs(relative)
                )
                error = f"{relative:+.1%}"
            words = [row["model"].rpartition("/")[2], f"{sizes.data_parallel} GPUs"]
            words += [
                "no DeepSpeed" if is_plain else f"ZeRO {row['zero_stage']}",
                f"{sizes.micro_batch} × {row['length']}",
            ]
            words += ["LoRA"] * bool(workload.lora) + ["checkpointing"] * workload.checkpointing
            cells = [
                row["kind"],
                row["gib"] or f"on {row['card_gib']}",
                f"{ours / GIB:.2f}" if ours else "not modelled",
                error,
            ]
            print(
                "|",
                " | ".join(
                    [", ".join(words), *cells, f"{theirs / GIB:.2f}" if theirs else "", row["source"]]
                ),
                "|",
                flush=True,
            )
    errors["all"] = [each for group in errors.values() for each in group]
    for name, group in errors.items():
        print(f"{name}: median error {median(group):.1%} over {len(group)} rows.")


if __name__ == "__main__":
    main()
