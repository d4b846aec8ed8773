"""An emulated CUDA device, on which the real DeepSpeed, the Trainer and dsbatch run on `cuda:N` with "nccl".

Every tensor is a CPU tensor to PyTorch's C++, so values are true. A note on its storage says which GPU it is
on, and owns a block in a model of the caching allocator.

    driver.py      the machine: its GPUs, what each process holds on them, and NVML
    allocator.py   the caching allocator
    runtime.py     one process's state: its contexts, current device, streams and random generators
    residence.py   which GPU a tensor is on
    operators.py   a dispatch mode, which checks each operator's devices and places its results
    calls.py       a function mode, which translates devices between Python and C++
    streams.py, graphs.py, nccl.py, flash_attention.py
    patches.py     puts all of that into torch

In the tests' own process, use the `gpu` fixture. For a launch, pass `kind="emulated"` to the harness.

It shows nothing of kernels, speed, races between streams or NCCL's hangs. Triton and compiled extensions do
not run. Autocast follows the CPU's lists of operators, and sparse tensors stay on the host.
"""
