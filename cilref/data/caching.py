"""The cache, which holds downloads and what is slow to compute. All of it can be deleted."""

import hashlib
import io
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from cilref.data.storage import replacing


def cache() -> Path:
    return Path(os.environ.get("CILREF_CACHE") or user_cache_path("cilref"))


def cached(name: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """`compute()`, kept on disk under a name that says all it depends on.

    The file begins with the checksum of its content, so a damaged one is made again.
    """
    file = cache() / f"{name}.array"
    with suppress(OSError), file.open("rb") as stored:
        if stored.read(32) == hashlib.file_digest(stored, "sha256").digest():
            stored.seek(32)
            return np.asarray(np.load(stored))
    array = compute()
    content = io.BytesIO()
    np.save(content, array)
    with suppress(OSError), replacing(file) as stream:  # a full disk only costs time
        stream.write(hashlib.sha256(content.getbuffer()).digest() + content.getbuffer())
    return array
