"""The tensors in a file that someone else saved, read without running any code from it."""

import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cilref.config import InputError
from cilref.data.importing import require

_USUAL_OBJECTS = (  # for the format before PyTorch 1.6, whose objects torch cannot list
    "argparse.Namespace numpy.dtype numpy.ndarray "
    "numpy.core.multiarray.scalar numpy.core.multiarray._reconstruct "
    "numpy._core.multiarray.scalar numpy._core.multiarray._reconstruct"
).split()


def read(file: Path) -> dict[str, Tensor]:
    """From `torch.save` or safetensors. `{"model": {"fc.bias": t}}` has the key "model/fc.bias"."""
    refuse_if_damaged(file)
    with file.open("rb") as stream:
        start = stream.read(9)
    is_safetensors = start[8:] == b"{"  # a JSON header, after its length
    if is_safetensors:
        require("pretrained", "safetensors")
    try:
        content = _safetensors(file) if is_safetensors else _pickled(file, start.startswith(b"PK"))
    except Exception as error:  # each reader has many of its own
        raise InputError(
            f"{file} is damaged, or holds something that only its own code can rebuild. "
            "Checkpoints load with weights_only=True, so save model.state_dict() with torch.save"
        ) from error
    tensors = dict(_tensors_in(content, ""))
    if not tensors:
        raise InputError(f"{file} holds no state dict: save model.state_dict(), and not the model")
    return tensors


def refuse_if_damaged(file: Path) -> None:
    """`torch.save` writes a zip archive with checksums, which `torch.load` does not check."""
    with file.open("rb") as stream, suppress(zipfile.BadZipFile, EOFError, RuntimeError, OSError):
        if stream.read(4) != b"PK\x03\x04" or not zipfile.ZipFile(stream).testzip():
            return
    raise InputError(f"{file} is damaged: it fails its checksum. Save it or copy it again")


def _safetensors(file: Path) -> Any:
    from safetensors.torch import load_file

    return load_file(file)


def _pickled(file: Path, is_zip: bool) -> Any:
    """Every object that is not plain data is rebuilt as a stand-in."""
    objects = _USUAL_OBJECTS
    if is_zip:
        objects = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    stand_ins: Any = [(_stand_in(name), name) for name in objects]
    with torch.serialization.safe_globals(stand_ins), file.open("rb") as stream:
        return torch.load(stream, map_location="cpu", weights_only=True)


def _tensors_in(content: Any, place: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(content, Tensor) and place:
        yield place[:-1], content
    elif isinstance(content, Mapping):
        for key, value in content.items():
            yield from _tensors_in(value, f"{place}{key}/")


def _stand_in(name: str) -> type:
    """What the file gets in place of a class or a function, which is never imported."""
    return _PlainDict if name.lower().endswith(("dict", "cfgnode")) else _Unread


class _Unread:
    """A Namespace, a NumPy array or any other object, with its content dropped."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


class _PlainDict:
    """For a defaultdict and its like, since torch puts items only into the dicts that it knows."""

    def __new__(cls, *_: Any) -> Any:
        return OrderedDict()
