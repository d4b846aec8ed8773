#!/bin/sh
# Install dsbatch and its development tools into .venv.
set -eu

[ -x .venv/bin/pip ] || "${PYTHON:-python3}" -m venv .venv

has_gpu() { nvidia-smi -L 2>/dev/null | grep -q GPU; }

# On Linux the default build of PyTorch brings gigabytes of CUDA. uv knows where the CPU build is.
if [ "$(uname)" = Linux ] && ! has_gpu && ! .venv/bin/python -c 'import torchvision' 2>/dev/null; then
    echo "No GPU found: installing the CPU build of PyTorch."
    { .venv/bin/pip install --quiet uv &&
        .venv/bin/uv pip install --quiet --python .venv/bin/python --torch-backend cpu torch torchvision
    } 2>.venv/cpu-build.log ||
        echo "It is out of reach (see .venv/cpu-build.log). Taking the default build, which also runs on a CPU."
fi

echo "Installing into .venv. This takes a few minutes, once."
.venv/bin/pip install --quiet --editable '.[dev]'
.venv/bin/python -m compileall -q dsbatch # As pip does for an ordinary install.
