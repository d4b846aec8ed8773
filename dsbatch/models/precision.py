"""Full fp32 arithmetic, for comparing two ways of computing the same thing."""

import torch


def use_exact_fp32() -> None:
    """Turn off TF32, which cuDNN uses for fp32 convolutions by default, and cuDNN's kernel benchmarking.

    TF32 keeps 10 bits of each input. Two kernels then round differently, and BatchNorm over a few samples
    magnifies that to a tenth of the update. Call this after the model is built, as its code may turn TF32 on.
    """
    # From PyTorch 2.9, this setting takes precedence over the flags below.
    if getattr(torch.backends, "fp32_precision", None) == "tf32":
        torch.backends.fp32_precision = "ieee"  # type: ignore[attr-defined, unused-ignore]
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = False
    torch.backends.cudnn.deterministic = True
