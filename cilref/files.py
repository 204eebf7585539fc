"""Writing a file whole or not at all, and loading weights and code. torch is imported late."""

import csv
import gc
import hashlib
import importlib.util
import io
import json
import os
import pickle
import re
import signal
import sys
import threading
import time
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from cilref.config import InputError, digest


class Damaged(Exception):
    """A file is missing, cut short, or holds more than tensors. One that can't be read is not."""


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


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Ctrl+C waits for the block's end. zipfile would turn it into an error of its own."""
    held: list[int] = []
    gets_signals = threading.current_thread() is threading.main_thread()
    with ExitStack() as handlers:
        for stop in (signal.SIGINT, signal.SIGTERM):
            if gets_signals and signal.getsignal(stop) is signal.default_int_handler:
                handlers.callback(signal.signal, stop, signal.default_int_handler)
                signal.signal(stop, lambda number, _: held.append(number))
        yield
    if held:
        raise KeyboardInterrupt


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as stream:
        stream.write(json.dumps(value, allow_nan=False, indent=1).encode())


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


def read_tensors(path: Path) -> Any:
    """Onto the CPU, without running any code from the file."""
    import torch

    try:
        return torch.load(io.BytesIO(path.read_bytes()), map_location="cpu", weights_only=True)
    except (FileNotFoundError, RuntimeError, EOFError, ValueError, pickle.UnpicklingError) as error:
        if isinstance(error, RuntimeError) and _is_intact(path):
            raise  # the fault is the machine's, as when memory runs out
        raise Damaged(path) from error


def _is_intact(path: Path) -> bool:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return any(n.endswith("/data.pkl") for n in archive.namelist()) and not archive.testzip()
    return False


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


def preload(module: str) -> None:
    """Import a large library. Its objects stay for good, so the collector is spared them all."""
    if module not in sys.modules and gc.isenabled():
        gc.disable()
        try:
            importlib.import_module(module)
            gc.freeze()
        finally:
            gc.enable()


def require(module: str) -> None:
    if not importlib.util.find_spec(module):
        raise InputError(f'this needs {module}, from the factors extra: pip install ".[factors]"')


def python_file(spec: str) -> tuple[Path, str]:
    """`my_file.py:name` -> the file, which exists, and the name."""
    file, _, name = spec.rpartition(":")
    if not file.endswith(".py"):
        raise InputError(f"{spec!r} is not of the form FILE.py:name")
    if not (path := Path(file).expanduser()).is_file():
        raise InputError(f"there is no file {file}")
    return path, name


def load_object(spec: str) -> Any:
    """Run `my_file.py:name`. Only a command line may name it, never a run folder."""
    path, name = python_file(spec)
    found = importlib.util.spec_from_file_location(f"user_{digest(str(path.resolve()))}", path)
    assert found and found.loader
    module = sys.modules[found.name] = importlib.util.module_from_spec(found)
    sys.path.append(str(path.resolve().parent))  # for the modules beside it
    try:
        found.loader.exec_module(module)
    except Exception as error:
        raise InputError(f"{path} failed to load: {type(error).__name__}: {error}") from error
    if not hasattr(module, name):
        raise InputError(f"{path} defines no {name}")
    return getattr(module, name)
