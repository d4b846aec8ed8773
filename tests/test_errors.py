import pytest

from dsbatch.errors import is_out_of_memory, reports_out_of_memory

NCCL = "NCCL error in: ProcessGroupNCCL.cpp:1970, unhandled cuda error" + " (run with NCCL_DEBUG=INFO)" * 20
FAILED_ALLOCATIONS = [
    "CUDA out of memory. Tried to allocate 2.00 GiB",
    "CUDA error: out of memory",
    "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
    "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    f"{NCCL}\nLast error:\nFailed to CUDA calloc 10485760 bytes",
    f"{NCCL}\nLast error:\nFailed to CUDA calloc async 608 bytes",
    f"{NCCL}\nLast error:\nFailed to CUDA host alloc 4 bytes",
    f"{NCCL}\nLast error:\nCuda failure 2 'out of memory'",
    "DefaultCPUAllocator: can't allocate memory: you tried to allocate 4 bytes",
    "could not create a primitive",
    "std::bad_alloc",
]
OTHERS = [
    NCCL,
    "CUDA error: an illegal memory access was encountered",
    "CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm`",
    "could not create a primitive descriptor for a convolution",
    "It is possible that dataloader's workers are out of shared memory.",
]


@pytest.mark.parametrize("text", FAILED_ALLOCATIONS + OTHERS, ids=lambda text: text[-40:])
def test_training_and_tune_agree_on_what_is_out_of_memory(text):
    log = f"[rank0]: RuntimeError: {text}".splitlines()
    expected = text in FAILED_ALLOCATIONS
    assert is_out_of_memory(RuntimeError(text)) == any(map(reports_out_of_memory, log)) == expected
