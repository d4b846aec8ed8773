"""Trace architectures at the default sizes of their configs. Target: 25 trace unchanged.

That shows that they run, and not that their estimates are right.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.memory.estimates import model_folder
from dsbatch.fit.hugging_face import forks
from dsbatch.fit.hugging_face.engine_config import engine_config
from dsbatch.fit.hugging_face.need import allocated_peak
from dsbatch.fit.hugging_face.trace import RankRun
from dsbatch.fit.hugging_face.workload import Workload
from dsbatch.units import GIB

NAMES = """
llama mistral mixtral qwen2 qwen2_moe qwen3 qwen3_moe qwen3_next gemma gemma2 gemma3_text gemma3 phi phi3 gpt2
gpt_neox gptj gpt_bigcode opt bloom falcon olmo2 olmoe granite cohere starcoder2 glm4 deepseek_v3 gpt_oss
llama4_text smollm3 mamba2 bert roberta modernbert deberta-v2 t5 bart
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES.split(), help="values of model_type")
    parser.add_argument("--stage", type=int, default=2)
    arguments = parser.parse_args()
    names, runs, traced = arguments.names, [], 0
    with tempfile.TemporaryDirectory() as scratch:
        for name in names:
            config = {"model_type": name, "decoder_start_token_id": 0}  # T5 has no default for that.
            workload = Workload(model_folder(Path(scratch), config), 256, precision="bf16")
            zero = engine_config({"zero_optimization": {"stage": arguments.stage}}, workload, 0)
            runs.append(RankRun(workload, zero, 8, 2, 1, 80 * GIB))
        for index, trace in forks.calls(
            "dsbatch.fit.hugging_face.tracing.calls:trace_of", [(run,) for run in runs]
        ):
            if isinstance(trace, Exception):
                print(f"{names[index]}: failed: {trace}", flush=True)
                continue
            traced += 1
            print(f"{names[index]}: {allocated_peak(trace, 2) / GIB:.1f} GiB", *trace.caveats, flush=True)
    print(f"{traced} of {len(names)} traced.")


if __name__ == "__main__":
    main()
