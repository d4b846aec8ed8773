"""How long `plan --profile` takes. Targets: under 1 s as profiled, and 5 s for 200 layers on 1,024 GPUs."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

from dsbatch.cost_model.profile import Profile, read_profile, write_profile

LAYERS, ROUNDS = 200, 5


def deepened(profile: Profile) -> Profile:
    """A model whose layers are drawn from the profile's."""
    drawn = random.Random(0).choices(range(len(profile.weights)), k=LAYERS)
    passes = [
        replace(
            each,
            **{name: [rows[n] for n in drawn] for name, rows in vars(each).items() if type(rows) is list},
        )
        for each in profile.passes
    ]
    weights, fused = ([rows[n] for n in drawn if rows] for rows in (profile.weights, profile.fused_weights))
    return replace(profile, weights=weights, fused_weights=fused, passes=passes, runs=[], most_stages=LAYERS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("profile", type=Path)
    given = parser.parse_args().profile
    with tempfile.TemporaryDirectory() as folder:
        deep = Path(folder, "deep.json")
        write_profile(deep, deepened(read_profile(given)))
        cases = {
            "as profiled, 8 GPUs": [given, "--gpus", "8"],
            "200 layers, 1,024 GPUs": [deep, "--gpus", "1024", "--global-batches", "16384"],
        }
        times: dict[str, list[float]] = {name: [] for name in cases}
        for number in range(ROUNDS):
            for name, flags in cases.items():
                command = [
                    sys.executable,
                    "-m",
                    "dsbatch",
                    "plan",
                    "--profile",
                    *flags,
                    "-o",
                    folder,
                    "--overwrite",
                ]
                begin = time.perf_counter()
                subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
                times[name].append(time.perf_counter() - begin)
                if number == ROUNDS - 1:
                    listed = json.loads(Path(folder, "candidates.json").read_text())["candidates"]
                    gaps = [each["cut_gap"] for each in listed if each["cut_gap"] is not None]
                    low, high = min(times[name]), max(times[name])
                    print(f"{name}: {median(times[name]):.2f} s ({low:.2f} to {high:.2f})")
                    print(
                        f"  cuts proved best for {gaps.count(0)} of {len(gaps)}; largest gap {max(gaps):.1%}"
                    )


if __name__ == "__main__":
    main()
