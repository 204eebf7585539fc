"""The tensors in a file that someone else saved, read without running any code from it."""

import importlib.util
import pickle
import re
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from cilref.config import InputError
from cilref.files import Damaged

_T = TypeVar("_T")
_USUAL_OBJECTS = (  # for the format before PyTorch 1.6, whose objects torch cannot list
    "argparse.Namespace numpy.dtype numpy.ndarray "
    "numpy.core.multiarray.scalar numpy.core.multiarray._reconstruct "
    "numpy._core.multiarray.scalar numpy._core.multiarray._reconstruct"
).split()


class Saved(NamedTuple):
    """`{"model": {"fc.bias": t}}` has the tensor "model.fc.bias", whose home is "model."."""

    tensors: dict[str, Tensor]
    homes: dict[str, str]


def read(path: Path) -> Saved:
    """From `torch.save` or safetensors, whatever the file is called."""
    with path.open("rb") as stream:
        start = stream.read(9)
    try:
        if start[8:] == b"{":  # after the length of a JSON header
            content = _read_safetensors(path)
        else:
            objects = _objects_in(path) if start.startswith(b"PK") else _USUAL_OBJECTS
            with torch.serialization.safe_globals([(_stand_in(name), name) for name in objects]):
                content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise InputError(
            f"{path} is damaged, or holds something that only its own code can rebuild. "
            "Checkpoints load with weights_only=True, so save model.state_dict() with torch.save"
        ) from error
    if not (found := list(_tensors_in(content, ""))):
        raise InputError(f"{path} holds no state dict: save model.state_dict(), and not the model")
    return Saved({name: t for name, _, t in found}, {name: home for name, home, _ in found})


def prefixes(names: Iterable[str], known: Callable[[str], bool]) -> Counter[str]:
    """What stands before a network's known names, and before how many, in the file's order."""
    return Counter(
        name[: word.start()]
        for name in names
        for word in re.finditer(r"^|(?<=[\W_])", name)
        if known(name[word.start() :])
    )


def under(named: Mapping[str, _T], prefix: str) -> dict[str, _T]:
    """The entries that have this prefix, without it."""
    return {k.removeprefix(prefix): value for k, value in named.items() if k.startswith(prefix)}


def _tensors_in(content: Any, home: str) -> Iterator[tuple[str, str, Tensor]]:
    if isinstance(content, Mapping):
        for key, value in content.items():
            if isinstance(value, Tensor):
                yield f"{home}{key}", home if isinstance(key, str) else f"{home}{key}", value
            else:
                yield from _tensors_in(value, f"{home}{key}.")


def _read_safetensors(path: Path) -> dict[str, Tensor]:
    if not importlib.util.find_spec("safetensors"):
        raise InputError(f"reading {path} needs the package safetensors: pip install safetensors")
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        return load_file(path)
    except SafetensorError as error:
        raise Damaged(path) from error


def _objects_in(path: Path) -> list[str]:
    """The classes and functions that the file names, beyond those of tensors and plain values."""
    try:
        return torch.serialization.get_unsafe_globals_in_checkpoint(path)
    except (RuntimeError, ValueError, EOFError, pickle.UnpicklingError) as error:
        raise Damaged(path) from error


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
