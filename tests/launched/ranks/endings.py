"""The main job, as on a busy machine: at its end, gloo's threads run only while the rank waits."""

import os
from contextlib import suppress
from pathlib import Path

from dsbatch.device.cluster import local_rank
from dsbatch.runtime.entry import main
from dsbatch.train import ranks as training


def starve_and_finish(*arguments, finish=training._finish):
    cores = sorted(os.sched_getaffinity(0))
    for thread in Path("/proc/self/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):
            os.sched_setaffinity(int(thread.name), {cores[local_rank() % len(cores)]})
            if "runloop" in (thread / "comm").read_text():
                os.sched_setscheduler(int(thread.name), os.SCHED_IDLE, os.sched_param(0))
    finish(*arguments)


training._finish = starve_and_finish
main()
