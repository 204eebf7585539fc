"""CIFAR-100, through torchvision."""

import socket
from collections.abc import Sequence
from functools import cached_property
from http.client import HTTPException
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from cilref.config import InputError
from cilref.data.sources import Source, cache, squares

_ARCHIVE = "cifar-100-python.tar.gz"


def on_disk() -> bool:
    return (cache() / "cifar-100-python" / "meta").exists()


def download() -> None:
    """Fetch and unpack the archive, unless a sound copy is in the cache."""
    from torchvision.datasets import CIFAR100

    patience = socket.getdefaulttimeout()
    socket.setdefaulttimeout(5)
    try:
        cache().mkdir(parents=True, exist_ok=True)
        with FileLock(cache() / "download.lock"):  # workers start together
            CIFAR100(cache(), train=False, download=True)
    except (OSError, RuntimeError, HTTPException) as error:
        folder = " For the folder here, write ./cifar100." if Path("cifar100").is_dir() else ""
        raise InputError(
            f"CIFAR-100 could not be downloaded ({error}). Put {CIFAR100.url} at "
            f"{cache() / _ARCHIVE}, or use --data shapes.{folder}"
        ) from error
    finally:
        socket.setdefaulttimeout(patience)


class Cifar100(Source):
    """Its classes go by their ids, which a dry run knows without the archive."""

    name = "cifar100"
    classes = [str(label) for label in range(100)]  # noqa: RUF012

    def _list(self, name: str) -> tuple[Sequence[Any], Sequence[Any]]:
        if not on_disk():
            return range(500), range(100)  # only a dry run gets here, and it only counts them
        train, test = (
            [(part, row) for row in np.flatnonzero(np.equal(self._parts[part].targets, int(name)))]
            for part in (0, 1)
        )
        return train, test

    def read(self, items: Sequence[Any], size: int) -> np.ndarray:
        return squares(np.stack([self._parts[part].data[row] for part, row in items]), size)

    def width(self, item: Any) -> int:
        return 32

    def title(self, name: str) -> str:
        return str(self._parts[0].classes[int(name)])

    @cached_property
    def _parts(self) -> list[Any]:
        from torchvision.datasets import CIFAR100

        download()  # restores files that were damaged
        return [CIFAR100(cache(), train=train) for train in (True, False)]
