"""`python -m benchmarks.study --data-dir DIR` runs the study, and writes its tables and plots into docs/."""

import argparse
import os
from pathlib import Path

from benchmarks.study.runs import Runner
from benchmarks.study.writing import write
from dsbatch.launching.devices import Device, place_ranks

ROOT = Path(__file__).parents[2]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data-dir", type=Path, default=Path("data"))
parser.add_argument(
    "-o", "--output", type=Path, default=Path("runs/study"), help="finished runs here are kept"
)
parser.add_argument("--parts", nargs="+", choices=["factors", "modes"], default=["factors", "modes"])
parser.add_argument("--repeats", type=int, default=2)
parser.add_argument("--device", type=Device, default=Device.AUTO)
arguments = parser.parse_args()
runner = Runner(arguments.data_dir.absolute(), arguments.output.absolute(), place_ranks(2, arguments.device))
os.chdir(ROOT)
results = [result for seed in range(arguments.repeats) for result in runner.repeat(seed, arguments.parts)]
write(results, arguments.parts, ROOT / "docs")
