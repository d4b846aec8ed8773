"""The time and memory of the whole answer of `dsbatch plan --model`.

Targets: under 60 s and 1.5 GiB for an 8B model, and under 3 minutes for a 70B model. The memory is the sum of
the processes' proportional set sizes, which counts each shared page once.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil

from benchmarks.memory.estimates import model_folder
from dsbatch.units import GIB

LLAMA = {"model_type": "llama", "vocab_size": 128256, "num_key_value_heads": 8, "intermediate_size": 14336}
LLAMA_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}
CASES = {
    "8B, ZeRO 2": (LLAMA, 2, 8, []),
    "8B, ZeRO 3": (LLAMA, 3, 8, ["--gradient-checkpointing"]),
    "8B, ZeRO 3, LoRA": (LLAMA, 3, 4, ["--gradient-checkpointing", "--lora-rank", "16"]),
    "70B, ZeRO 3, 64 GPUs": (LLAMA | LLAMA_70B, 3, 64, ["--gradient-checkpointing"]),
    "70B, ZeRO 3, too few GPUs": (LLAMA | LLAMA_70B, 3, 8, ["--gradient-checkpointing"]),
}


def measure(command: list[str]) -> tuple[float, int]:
    start, peak = time.perf_counter(), 0
    process = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(each.memory_full_info().pss for each in (process, *process.children(True))))
        time.sleep(1)
    assert b"estimates" in process.stdout.read()
    return time.perf_counter() - start, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", default="", help="run the cases whose name has this text")
    arguments = parser.parse_args()
    commands = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, (model, stage, gpus, flags) in CASES.items():
            folder = model_folder(Path(scratch), model)
            zero = {"stage": stage, "reduce_bucket_size": "auto", "stage3_prefetch_bucket_size": "auto"}
            config = {
                "train_micro_batch_size_per_gpu": 2,
                "gradient_accumulation_steps": 8,
                "zero_optimization": zero,
            }
            Path(folder, "ds.json").write_text(json.dumps(config | {"bf16": {"enabled": True}}))
            words = [
                "--config",
                f"{folder}/ds.json",
                "--model",
                folder,
                "--seq-length",
                "2048",
                "--memory",
                "80GiB",
            ]
            if arguments.only in name:
                commands[name] = [
                    sys.executable,
                    "-m",
                    "dsbatch",
                    "plan",
                    *words,
                    "--gpus",
                    str(gpus),
                    *flags,
                ]
        rounds = [{name: measure(each) for name, each in commands.items()} for _ in range(arguments.repeats)]
    for name in commands:
        times, peaks = zip(*(each[name] for each in rounds), strict=True)
        print(
            f"{name}: {median(times):.0f} s ({min(times):.0f}-{max(times):.0f}), {max(peaks) / GIB:.2f} GiB"
        )


if __name__ == "__main__":
    main()
