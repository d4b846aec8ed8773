"""`failing_jobs.py NAME.json...` runs dsbatch's entry point on two CPU ranks for each job, after one import.

Each job leaves its output in `NAME.log`, and its exit code in `NAME.code`.
"""

import gc
import multiprocessing
import os
import sys
import time
from pathlib import Path

from dsbatch.launching.launcher import free_port
from dsbatch.runtime import entry
from dsbatch.train import shutdown


def run(path, rank, port):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    log = os.open(path.with_suffix(".log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(log, stream)
    shutdown._GRACE_SECONDS = 1
    entry.main(["--config", str(path)])


import deepspeed  # noqa: E402, F401
import torchvision  # noqa: E402, F401

gc.freeze()
for path in map(Path, sys.argv[1:]):
    port = free_port()
    ranks = [
        multiprocessing.get_context("fork").Process(target=run, args=(path, rank, port)) for rank in range(2)
    ]
    for process in ranks:
        process.start()
    while None in (codes := [each.exitcode for each in ranks]) and not any(codes):
        time.sleep(0.05)
    for process in ranks:
        process.kill()
        process.join()
    path.with_suffix(".code").write_text(str(next(filter(None, codes), 0)))
