"""PyTorch's choice of attention kernel, for a job whose shapes change at every micro-batch."""

from contextlib import ExitStack

import torch
from torch.backends import cuda


def avoid_cudnn_attention(undo: ExitStack, device: torch.device) -> None:
    """Prefer PyTorch's other fused kernels until `undo` is unwound, as cuDNN builds a plan for each shape."""
    has_other = cuda.flash_sdp_enabled() and cuda.mem_efficient_sdp_enabled()
    if torch.device(device).type == "cuda" and has_other and cuda.cudnn_sdp_enabled():
        cuda.enable_cudnn_sdp(False)
        undo.callback(cuda.enable_cudnn_sdp, True)
