"""`forked.py RANKS SCRIPT ...` runs the script on that many ranks, after one import of the libraries."""

import gc
import multiprocessing
import os
import runpy
import sys
import time
from pathlib import Path

from dsbatch.device.cluster import export_rank_variables
from tests.emulated_gpu import driver


def run(rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    export_rank_variables()
    sys.path[0] = str(Path(sys.argv[0]).parent)
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    ranks, sys.argv = int(sys.argv[1]), sys.argv[2:]
    is_emulated = driver.VARIABLE in os.environ
    if os.environ["DS_ACCELERATOR"] == "cpu" or is_emulated:  # Real CUDA does not survive a fork.
        gc.disable()
        import deepspeed  # noqa: F401
        import torchvision  # noqa: F401

        gc.freeze()
        gc.enable()
    if is_emulated:
        from tests.emulated_gpu import runtime

        runtime.current.allow_fork()
    running = [multiprocessing.get_context("fork").Process(target=run, args=(rank,)) for rank in range(ranks)]
    for process in running:
        process.start()
    while None in (codes := [each.exitcode for each in running]) and not any(codes):
        time.sleep(0.1)
    for process in running:
        process.kill()
    sys.exit(any(codes))
