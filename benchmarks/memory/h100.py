"""The memory estimate against peaks that were measured on an H100.

Targets: a median error of the allocated peak under 0.5%, and none over 4%. The need is above every cap at
which a job ran out of memory, and within 10% of the lowest cap at which it ran.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.memory.estimates import deepspeeds_estimate, estimate, model_folder
from dsbatch.batch import Sizes
from dsbatch.fit.hugging_face.need import outside_allocator
from dsbatch.fit.hugging_face.workload import Lora, Workload
from dsbatch.units import GIB, counted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path, help="a JSON line for each measured job")
    rows = [json.loads(line) for line in parser.parse_args().rows.read_text().splitlines()]
    errors, false_fits, excesses = [], 0, []
    print("| job | measured | estimate | error | DeepSpeed's | need | failed at | ran at |")
    with tempfile.TemporaryDirectory() as scratch:
        for row in rows:
            os.environ["PYTORCH_CUDA_ALLOC_CONF"] = f"expandable_segments:{row['expandable_segments']}"
            workload = Workload(
                model_folder(Path(scratch), row["config"]),
                row["length"],
                Lora(row["lora_rank"]) if row["lora_rank"] else None,
                row["checkpointing"],
                attention=row["attention"],
                precision=row["precision"],
                is_padded=row["padded"],
            )
            config = {"zero_optimization": row["zero_optimization"], "gradient_clipping": 1.0}
            stage, sizes = (
                config["zero_optimization"]["stage"],
                Sizes(row["micro_batch"], row["accumulation"], row["world"]),
            )
            fit = estimate(config, workload, sizes, 80 * GIB)
            real, ours = row["allocated_peak_bytes"], fit.as_written.allocated_bytes[0]
            # The caps were on the allocator, which holds neither the context nor NCCL's buffers.
            need = fit.as_written.highest_peak_bytes - sum(outside_allocator(row["world"]).values())
            failed, ran = row["failed_under_bytes"], row["ran_under_bytes"]
            errors.append(abs(ours / real - 1))
            false_fits += need <= (failed or 0)
            excesses += [need / ran - 1] if ran else []
            words = [
                row["model"],
                counted(row["world"], "GPU"),
                f"ZeRO {stage}",
                f"{sizes.micro_batch} × {row['length']}",
            ]
            words += [row["precision"]] * (row["precision"] != "bf16") + ["LoRA"] * bool(row["lora_rank"])
            words += [
                key.replace("_", " ")
                for key in ("checkpointing", "padded", "expandable_segments")
                if row[key]
            ]
            amounts = (real, ours, deepspeeds_estimate(fit, workload, stage), need, failed, ran)
            cells = [f"{each / GIB:.2f}" if each else "" for each in amounts]
            print(
                "|",
                " | ".join([", ".join(words), *cells[:2], f"{ours / real - 1:+.2%}", *cells[2:]]),
                "|",
                flush=True,
            )
    print(f"Error of the allocated peak: median {median(errors):.2%}, largest {max(errors):.2%}.")
    print(f"Jobs that are said to fit under a cap at which they failed: {false_fits}.")
    print(f"The need against the lowest cap that ran: {min(excesses):+.1%} to {max(excesses):+.1%}.")


if __name__ == "__main__":
    main()
