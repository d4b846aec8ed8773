"""Runs checks inside the ranks of one launch. Rank 0 saves each result at once, as the next may crash."""

import argparse
import gc
import json
from dataclasses import asdict
from pathlib import Path

from dsbatch.gpu_check.checks import call_check
from dsbatch.gpu_check.running import MACHINE_FILE
from dsbatch.gpu_check.setup import CheckSetup
from dsbatch.train.joining import joined
from dsbatch.train.shutdown import as_rank


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("functions", nargs="+")
    parser.add_argument("--gpus", type=int, required=True)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--local_rank")
    arguments = parser.parse_args()
    with as_rank(), joined():
        from deepspeed.utils import groups
        from torch import distributed

        from dsbatch.device.machine import describe_machine
        from dsbatch.integrations.deepspeed.accelerator import world

        machine = describe_machine(world())
        setup = CheckSetup(machine["device"], arguments.gpus, arguments.small, arguments.folder)
        if distributed.get_rank() == 0:
            (setup.folder / MACHINE_FILE).write_text(json.dumps(machine))
        for function in arguments.functions:
            result = call_check(function, setup)
            if distributed.get_rank() == 0:
                (setup.folder / f"{function}.json").write_text(json.dumps(asdict(result)))
            groups.mpu = None  # A pipeline leaves its grid here, and a later plain engine trips on it.
            gc.collect()


if __name__ == "__main__":
    main()
