"""How quickly `dsbatch check` answers. Targets: one file in under 0.5 s, and 1,000 in under 5 s."""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path
from statistics import median

from dsbatch.job_files.syntax.reading import templates


def seconds(command: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run(command, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--configs", type=Path, help="a folder of configs to copy; default: the templates")
    parser.add_argument("--repeats", type=int, default=7)
    arguments = parser.parse_args()
    sources = sorted(arguments.configs.glob("*.json")) if arguments.configs else list(templates().values())
    with tempfile.TemporaryDirectory() as folder:
        files = [
            shutil.copyfile(source, f"{folder}/{n}.json") for n, source in zip(range(1000), cycle(sources))
        ]
        check = [sys.executable, "-m", "dsbatch", "check", "--gpus", "8"]
        commands = {
            "importing DeepSpeed": [sys.executable, "-c", "import deepspeed"],
            "one file": [*check, files[0]],
            "1,000 files": [*check, *files],
        }
        rounds = [
            {name: seconds(command) for name, command in commands.items()} for _ in range(arguments.repeats)
        ]
    for name in commands:
        times = [each[name] for each in rounds]
        ratio = median(each[name] / each["importing DeepSpeed"] for each in rounds)
        print(
            f"{name}: {median(times):.2f} s ({min(times):.2f} to {max(times):.2f}), {ratio:.2f} of the import"
        )


if __name__ == "__main__":
    main()
