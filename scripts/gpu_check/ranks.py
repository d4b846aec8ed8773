"""Runs checks inside the ranks of one launch. Rank 0 saves each result at once, as the next may crash."""

import argparse
import gc
import json
import time
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

from dsbatch.runtime.entry import joined
from dsbatch.runtime.shutdown import as_rank


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("functions", nargs="+")
    parser.add_argument("--local_rank")
    arguments = parser.parse_args()
    with as_rank(), joined():
        from deepspeed.utils import groups
        from torch import distributed

        from dsbatch.device.machine import describe_machine
        from dsbatch.integrations.deepspeed.accelerator import world

        machine = describe_machine(world())
        for function in arguments.functions:
            start, (module, name) = time.monotonic(), function.split(".")
            result = getattr(import_module(f"scripts.gpu_check.{module}"), name)(
                machine["device"], arguments.folder
            )
            if distributed.get_rank() == 0:
                saved = {**asdict(result), "seconds": time.monotonic() - start, "machine": machine}
                (arguments.folder / f"{function}.json").write_text(json.dumps(saved))
            groups.mpu = None  # A pipeline leaves its grid here, and a later plain engine trips on it.
            gc.collect()


if __name__ == "__main__":
    main()
