"""The cache, which holds downloads and what is slow to compute. All of it can be deleted."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from cilref.data.storage import Damaged, read_array, write_array


def cache() -> Path:
    return Path(os.environ.get("CILREF_CACHE") or user_cache_path("cilref"))


def cached(name: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """`compute()`, kept on disk under a name that says all it depends on.

    A damaged file is made again.
    """
    file = cache() / f"{name}.npy"
    with suppress(OSError, Damaged):
        return np.asarray(read_array(file))
    array = compute()
    with suppress(OSError):  # a full disk only costs time
        write_array(file, array)
    return array
