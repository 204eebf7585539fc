"""The many ways in which a device says that it is full. This file does not import torch."""

from cilref.config import RunError

OUT_OF_MEMORY = "out of memory: end other programs that use the device, and repeat"
_WORDS = (
    "out of memory",  # CUDA and mps
    "not enough memory",  # these three are the CPU's
    "can't allocate memory",
    "bad_alloc",
    "_ALLOC_FAILED",  # cuBLAS and cuDNN, which allocate outside torch
    "_ALLOCATION_FAILED",
    "unable to find an engine",  # cuDNN, when it has room for no algorithm's workspace
    "Unable to find a valid cuDNN algorithm",
)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    is_torchs = isinstance(error, RuntimeError) and not isinstance(error, RunError)
    return is_torchs and any(words in str(error) for words in _WORDS)
