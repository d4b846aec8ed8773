"""Prints a Megatron log whose speed follows from its flags, and fails in the ways that it is told to."""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

parser = argparse.ArgumentParser()
for flag in ("micro-batch-size", "global-batch-size", "tensor-model-parallel-size", "seq-length"):
    parser.add_argument(f"--{flag}", type=int, default=1)
for flag in ("fits", "hangs-at", "crashes-at", "own-batch", "lucky-once"):
    parser.add_argument(f"--{flag}", type=int, default=0)
given, rest = parser.parse_known_args()
size, total, tp = given.micro_batch_size, given.global_batch_size, given.tensor_model_parallel_size
with Path("launches").open("a") as file:
    file.write(json.dumps({"micro_batch": size, "global_batch": total, "tp": tp, "rest": rest}) + "\n")

if size == given.hangs_at and not Path("fixed").exists():
    deaf = "import signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(600)"
    orphan = f"import subprocess, sys; print(subprocess.Popen([sys.executable, '-c', {deaf!r}]).pid)"
    with Path("pids.part").open("w") as file:
        subprocess.run([sys.executable, "-c", orphan], stdout=file, start_new_session=True)
        file.write(str(os.getpid()))
    Path("pids.part").rename("pids")
    time.sleep(600)
if size == given.crashes_at:
    raise KeyError("no such tokenizer")
if given.fits and size > given.fits * (tp - 1):
    sys.exit("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB")

is_unlucky = size == given.lucky_once and Path("launches").read_text().count(f'"micro_batch": {size},') > 1
print(f"[Rank 0] (after 1 iterations) memory (MB) | allocated: 1.00 | max reserved: {1000 * size / tp:.2f}")
for step in range(1, 121):
    ms = (
        total
        * tp
        * (1 + 4 / size + size / 16)
        * given.seq_length**0.5
        * (9 if step <= 10 or is_unlucky else 1)
    )
    print(
        f" iteration {step:8}/    1000 | elapsed time per iteration (ms): {ms:.1f} | "
        f"global batch size: {given.own_batch or total:5} | lm loss: 7.1E+00 |"
    )
time.sleep(600 * ("--ends" not in rest))
