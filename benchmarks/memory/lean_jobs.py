"""The trace of quantized weights and of Liger against published peaks. Target: a median error of at most 6%.

The figures are from `scripts/benchmarks/refs/` of foundation-model-stack/fms-acceleration at commit 876e2ed:
`a100_80gb.csv`, and `a100_80gb_liger.csv` for the jobs with Liger. Each job ran on one A100 80GB without
DeepSpeed, with LoRA of rank 16 on the attention, checkpointing and FlashAttention, on packs of 4,096 tokens.
"""

import tempfile
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.memory.estimates import model_folder
from dsbatch.fit.hugging_face import forks
from dsbatch.fit.hugging_face.need import need_of
from dsbatch.fit.hugging_face.workload import FLASH_ATTENTION, Lora, Quantization, Workload
from dsbatch.units import GIB

_OF_7B = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_hidden_layers": 32}
_OF_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_hidden_layers": 80,
}
MODELS = {
    "Mistral-7B": {"model_type": "mistral", "vocab_size": 32000, "num_key_value_heads": 8, **_OF_7B},
    "Llama-3-8B": {"model_type": "llama", "vocab_size": 128256, "num_key_value_heads": 8, **_OF_7B},
    "Llama-2-70B": {"model_type": "llama", "vocab_size": 32000, "num_key_value_heads": 8, **_OF_70B},
}
WEIGHTS = {"bf16": None, "QLoRA": Quantization(is_double=True), "GPTQ": Quantization("gptq", 4, 128)}
LORA = Lora(16, ("q_proj", "k_proj", "v_proj", "o_proj"), 0.1)
CARD_BYTES = 80 * GIB


class Published(NamedTuple):
    model: str
    weights: str
    has_liger: bool
    micro_batch: int
    allocated_bytes: int | None
    """None if the job ran out of memory."""


PUBLISHED = [
    Published("Mistral-7B", "QLoRA", False, 4, 16373838336),
    Published("Mistral-7B", "QLoRA", False, 8, 28412178944),
    Published("Mistral-7B", "GPTQ", False, 4, 16404148736),
    Published("Mistral-7B", "GPTQ", False, 8, 28442489344),
    Published("Llama-2-70B", "QLoRA", False, 4, 68126381056),
    Published("Llama-2-70B", "QLoRA", False, 8, None),
    Published("Llama-2-70B", "GPTQ", False, 4, 67069711872),
    Published("Llama-2-70B", "GPTQ", False, 8, None),
    Published("Llama-3-8B", "bf16", True, 4, 24905936896),
    Published("Llama-3-8B", "bf16", True, 16, 50891223040),
    Published("Llama-3-8B", "bf16", True, 32, None),
    Published("Llama-3-8B", "QLoRA", True, 4, 14411297792),
    Published("Llama-3-8B", "QLoRA", True, 16, 39987639296),
    Published("Mistral-7B", "bf16", True, 4, 23530188288),
    Published("Mistral-7B", "bf16", True, 16, 50119454208),
    Published("Mistral-7B", "bf16", True, 32, None),
]


def main() -> None:
    errors = []
    print("| job | published | traced | error | need |")
    with tempfile.TemporaryDirectory() as scratch:
        for row in PUBLISHED:
            workload = Workload(
                model_folder(Path(scratch), MODELS[row.model]),
                4096,
                LORA,
                checkpointing=True,
                attention=FLASH_ATTENTION,
                quantization=WEIGHTS[row.weights],
                has_liger=row.has_liger,
            )
            trace = forks.call("benchmarks.memory.source_loops:without_deepspeed", workload, row.micro_batch)
            need = need_of(trace, row.micro_batch, 1)
            cells = [
                "OOM",
                f"{need.allocated_bytes / GIB:.2f}",
                "said to fit" * (need.peak_bytes <= CARD_BYTES),
            ]
            if row.allocated_bytes:
                errors.append(need.allocated_bytes / row.allocated_bytes - 1)
                cells[::2] = f"{row.allocated_bytes / GIB:.2f}", f"{errors[-1]:+.1%}"
            job = f"{row.model}, {row.weights}{', Liger' * row.has_liger}, {row.micro_batch} × 4096"
            print("|", " | ".join([job, *cells, f"{need.peak_bytes / GIB:.1f}"]), "|", flush=True)
    print(f"The median error is {median(map(abs, errors)):.1%}, over {len(errors)} allocated peaks.")


if __name__ == "__main__":
    main()
