"""Writing a file whole or not at all, and reading it back checked. torch is imported late.

Every checksum is a CRC-32. A zip archive, such as .npz and .pt, has its own, and we put one at the
end of an .npy file.
"""

import csv
import hashlib
import io
import json
import math
import os
import re
import time
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from pickle import UnpicklingError
from tokenize import TokenError
from typing import IO, Any

from cilref.config import digest

_BAD_CONTENT = ValueError, EOFError, RuntimeError, TokenError, zipfile.BadZipFile, zlib.error


class Damaged(Exception):
    """A stored file is missing, or fails its checksum."""


@contextmanager
def replacing(path: Path, wait: bool = True) -> Iterator[IO[bytes]]:
    """A stream that becomes `path` once it is complete and, if we `wait`, on the disk.

    Without the wait, a killed program still leaves no half of a file, but a power cut can.
    """
    if not path.parent.is_dir():  # asking is quicker than trying
        path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as stream:
            yield stream
            if wait:
                stream.flush()
                os.fsync(stream.fileno())
        _rename(partial, path)
    except BaseException as error:
        partial.unlink(missing_ok=True)
        if isinstance(error, OSError):
            raise OSError(error.errno, error.strerror or str(error), str(path)) from error
        raise


def _rename(old: Path, new: Path) -> None:
    for _ in range(40):  # Windows refuses while another process is reading the file
        with suppress(PermissionError):
            os.replace(old, new)
            return
        time.sleep(0.05)
    os.replace(old, new)


def flush(files: Iterable[Path]) -> None:
    """Wait until these files are on the disk. Together they take far less time than in turn."""

    def flush_one(file: Path) -> None:
        with file.open("r+b") as stream:
            os.fsync(stream.fileno())

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(flush_one, files))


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
    """An .npy file, and then its checksum, which NumPy ignores.

    Arrays are many, and a damaged one is made again. So we do not wait for the disk.
    """
    content = _as_npy(array)
    with replacing(path, wait=False) as stream:
        stream.write(content + _checksum(content))


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """An .npz file. As in `write_array`, we do not wait for the disk."""
    buffer = io.BytesIO()
    archive = _InterruptibleZip(buffer, "w")
    for name, array in arrays.items():
        archive.writestr(zipfile.ZipInfo(f"{name}.npy"), _as_npy(array))
    archive.close()
    with replacing(path, wait=False) as stream:
        stream.write(buffer.getbuffer())


class _InterruptibleZip(zipfile.ZipFile):
    def __del__(self) -> None:
        """It is not closed after Ctrl+C, which closing would turn into an error, as in np.savez."""


def _as_npy(array: Any) -> bytes:
    import numpy as np

    buffer = io.BytesIO()
    np.lib.format.write_array(buffer, np.asanyarray(array), allow_pickle=False)
    return buffer.getvalue()


def read_array(path: Path) -> Any:
    """The array of an .npy file, if it is sound."""
    with _reading(path) as stream:
        content = stream.getvalue()
        array, end = _from_npy(content)
    if content[end:] not in (_checksum(content[:end]), b""):  # a plain .npy file has none
        raise Damaged(path)
    return array


def read_arrays(path: Path, names: Collection[str] = ()) -> dict[str, Any]:
    """The arrays of an .npz file, if they are sound: all, or those of these `names` that it has."""
    arrays = {}
    with _reading(path) as content:
        archive = _archive(content)
        for entry in archive.infolist():
            name = entry.filename.removesuffix(".npy")
            with archive.open(entry) as stream:  # opening checks its name, and reading the rest
                if name in names or not names:
                    arrays[name], _ = _from_npy(stream.read())
    return arrays


def _from_npy(content: bytes) -> tuple[Any, int]:
    """The array, and where it ends. NumPy's own reader spends most of its time on the header."""
    import numpy as np

    start = 10 + int.from_bytes(content[8:10], "little")
    shape, is_fortran, dtype = _parsed_header(content[:start])
    flat = np.frombuffer(content, dtype, math.prod(shape), start).copy()
    return flat.reshape(shape, order="F" if is_fortran else "C"), start + flat.nbytes


@lru_cache(64)
def _parsed_header(header: bytes) -> tuple[Any, ...]:
    import numpy as np

    stream = io.BytesIO(header)
    np.lib.format.read_magic(stream)
    return tuple(np.lib.format.read_array_header_1_0(stream))


def read_checked(path: Path) -> io.BytesIO:
    """The content of an .npy file, or of a zip archive such as .npz and .pt, if it is sound."""
    if path.suffix == ".npy":
        read_array(path)
    with _reading(path) as content:
        if path.suffix != ".npy" and _archive(content).testzip() is not None:
            raise Damaged(path)
    content.seek(0)
    return content


@contextmanager
def _reading(path: Path) -> Iterator[io.BytesIO]:
    try:
        yield io.BytesIO(path.read_bytes())
    except (FileNotFoundError, OverflowError, *_BAD_CONTENT) as error:
        raise Damaged(path) from error


def _archive(content: io.BytesIO) -> zipfile.ZipFile:
    archive = zipfile.ZipFile(content)
    # No comment is written, so one is a damaged length that hides the entries after it.
    if any(entry.comment for entry in archive.infolist()):
        raise zipfile.BadZipFile
    return archive


def read_tensors(path: Path) -> Any:
    """Onto the CPU, without running any code from the file."""
    import torch

    # torch reads parts of a zip's directory that no checksum covers, so it gets a fresh archive.
    checked = zipfile.ZipFile(read_checked(path))
    fresh = io.BytesIO()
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
