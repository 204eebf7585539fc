"""Writing a file whole or not at all, and reading it back checked. torch is imported late."""

import csv
import hashlib
import io
import json
import os
import re
import time
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from pickle import UnpicklingError
from tokenize import TokenError
from typing import IO, Any

from cilref.config import digest

_BAD_CONTENT = ValueError, EOFError, RuntimeError, TokenError, zipfile.BadZipFile, zlib.error


class Damaged(Exception):
    """A stored file is missing, or fails its checksum."""


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A stream that becomes `path` once it is complete and on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        for _ in range(40):  # Windows refuses while another process is reading the file
            with suppress(PermissionError):
                os.replace(partial, path)
                return
            time.sleep(0.05)
        os.replace(partial, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any, indent: int | None = 1) -> None:
    with replacing(path) as stream:
        stream.write(json.dumps(value, allow_nan=False, indent=indent).encode())


def write_csv(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    def inert(value: Any) -> Any:  # a spreadsheet would run text that begins like a formula
        formula = isinstance(value, str) and value.lstrip().startswith(tuple("=+-@"))
        return f"'{value}" if formula else value

    text = io.StringIO()
    csv.writer(text).writerows(map(inert, row) for row in rows)
    with replacing(path) as stream:
        stream.write(text.getvalue().encode("utf-8-sig"))  # the mark tells Excel it is UTF-8


def write_tensors(path: Path, value: Any) -> None:
    import torch

    buffer = io.BytesIO()  # torch.save would hide a full disk behind an error of its own
    torch.save(value, buffer)
    with replacing(path) as stream:
        stream.write(buffer.getbuffer())


def write_array(path: Path, array: Any) -> None:
    """An .npy file has no checksum of its own, so its CRC-32 follows it. NumPy ignores that."""
    import numpy as np

    np.save(buffer := io.BytesIO(), array)
    with replacing(path) as stream:
        stream.write(buffer.getvalue() + _checksum(buffer.getvalue()))


def write_arrays(path: Path, arrays: Mapping[str, Any], compressed: bool = False) -> None:
    import numpy as np

    save, buffer = np.savez_compressed if compressed else np.savez, io.BytesIO()
    with ThreadPoolExecutor(1) as pool:  # out of reach of Ctrl+C, which zipfile turns into an error
        pool.submit(save, buffer, **arrays).result()
    with replacing(path) as stream:
        stream.write(buffer.getbuffer())


def read_checked(path: Path) -> io.BytesIO:
    """The content of an .npy file, or of a zip archive such as .npz and .pt, if it is sound."""
    import numpy as np

    try:
        content = io.BytesIO(raw := path.read_bytes())
        if path.suffix == ".npy":
            np.lib.format.read_array(content)
            end = content.tell()
            is_sound = raw[end:] in (_checksum(raw[:end]), b"")  # a plain .npy file has none
        else:
            archive = zipfile.ZipFile(content)
            # No comment is written, so one is a damaged length that hides the entries after it.
            hides = any(entry.comment for entry in archive.infolist())
            is_sound = archive.testzip() is None and not hides
    except (FileNotFoundError, OverflowError, *_BAD_CONTENT) as error:
        raise Damaged(path) from error
    if not is_sound:
        raise Damaged(path)
    return io.BytesIO(raw)


def read_tensors(path: Path) -> Any:
    """Onto the CPU, without running any code from the file."""
    import torch

    # torch reads parts of a zip's directory that no checksum covers, so it gets a fresh archive.
    checked, fresh = zipfile.ZipFile(read_checked(path)), io.BytesIO()
    with zipfile.ZipFile(fresh, "w") as archive:
        for name in checked.namelist():
            archive.writestr(name, checked.read(name))
    fresh.seek(0)
    try:
        return torch.load(fresh, map_location="cpu", weights_only=True)
    except UnpicklingError as error:
        raise Damaged(path) from error


def _checksum(raw: bytes) -> bytes:
    return zlib.crc32(raw).to_bytes(4)


def digests(state: Mapping[str, Any]) -> dict[str, str]:
    """A name for the content of each tensor."""
    import torch

    def content(tensor: torch.Tensor) -> str:
        raw = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        return digest([str(tensor.dtype), tensor.shape, hashlib.sha256(raw.data).hexdigest()])

    return {name: content(tensor) for name, tensor in state.items()}


def slug(text: str) -> str:
    """Text as part of a file's name, on any system."""
    return re.sub(r"[^\w+.]+", "-", text).strip("-.")[:40]
