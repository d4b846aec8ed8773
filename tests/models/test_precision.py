"""TF32 goes off and comes back, through whichever of PyTorch's settings the user turned it on."""

import subprocess
import sys

SETTINGS = [
    "pass",
    "backends.cuda.matmul.allow_tf32 = True",
    "torch.set_float32_matmul_precision('medium')",
    "backends.fp32_precision = 'tf32'",
    "backends.cuda.matmul.fp32_precision = 'tf32'",
    "backends.cudnn.fp32_precision = 'tf32'",
    "backends.cudnn.rnn.fp32_precision = 'ieee'",
]
PROGRAM = """
import os, sys, torch
from torch import backends
from dsbatch.models.precision import without_tf32

def uses_tf32():
    kinds = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn
    return [kind.fp32_precision == "tf32" for kind in kinds]

def older_settings():
    try:
        return torch.get_float32_matmul_precision(), backends.cudnn.allow_tf32
    except RuntimeError:
        return None

for setting in sys.argv[1:]:
    if not os.fork():  # The settings cannot all be reset.
        exec(setting)
        before = uses_tf32(), older_settings()
        with without_tf32():
            inside = uses_tf32()
        print(setting, any(inside), (uses_tf32(), older_settings()) == before, flush=True)
        os._exit(0)
    os.wait()
"""


def test_tf32_is_off_inside_the_block_and_as_it_was_afterwards():
    result = subprocess.run([sys.executable, "-c", PROGRAM, *SETTINGS], capture_output=True, text=True)
    assert result.stdout.splitlines() == [f"{setting} False True" for setting in SETTINGS], result.stderr
