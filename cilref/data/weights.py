"""Checkpoints that someone else saved, read without running any code from them."""

import re
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cilref.config import InputError, digest
from cilref.data import importing
from cilref.data.importing import python_file, require
from cilref.data.storage import digests

_Say = Callable[[str], None]
_SHELL_SPELLINGS: list[Callable[[str], str]] = [  # by which a shell sorts, as its locale has it
    lambda name: name,
    lambda name: re.sub(r"[\W_]", " ", name.lower()),
    lambda name: re.sub(r"[\W_]", "", name.lower()),
]
_LAST = re.compile("final|last|latest|best")
_USUAL_OBJECTS = (  # for the format before PyTorch 1.6, whose objects torch cannot list
    "argparse.Namespace numpy.dtype numpy.ndarray "
    "numpy.core.multiarray.scalar numpy.core.multiarray._reconstruct "
    "numpy._core.multiarray.scalar numpy._core.multiarray._reconstruct"
).split()


def from_files(
    model: str, files: Sequence[Path], weights: str | None, say: _Say
) -> tuple[Callable[[list[int]], nn.Module], list[str]]:
    """From `analyze`'s flags: a function from the steps so far to their network, and its code."""
    ordered = in_order(files)
    build = importing.load(model)
    say_once = cache(say)
    if ordered != list(files):
        say(f"Taking the checkpoints in the order of their numbers: {', '.join(map(str, ordered))}")

    def network(steps: list[int]) -> nn.Module:
        try:
            module = build(steps)
        except Exception as error:
            raise InputError(f"{model}({steps}) raised {error!r}") from error
        if not isinstance(module, nn.Module):
            raise InputError(f"{model} returned {type(module).__name__}, not an nn.Module")
        return load_weights(module, ordered[len(steps) - 1], weights, say_once)

    return network, [repr(python_file(model)[0].read_bytes().splitlines())]


def in_order(files: Sequence[Path]) -> list[Path]:
    """Undo a shell's sorting, which puts task10 before task2. Any other order was meant.

    A pattern may give only some of the files, as in `start.pt task*.pt final.pt`.
    """
    _check_unnumbered(files)
    alike = groupby(_by_numbers(files), key=lambda file: re.sub(r"\d+", "", str(file)))
    return [file for _, group in alike for file in _by_numbers(list(group))]


def _check_unnumbered(files: Sequence[Path]) -> None:
    """A shell may sort a file with no number to the wrong end, as with `last-v1.ckpt last.ckpt`.

    Such a file is expected before the numbered ones or, if it has a name like `final`, after them.
    """
    for one, next_one in pairwise(files):
        if not any(spell(str(one)) < spell(str(next_one)) for spell in _SHELL_SPELLINGS):
            continue
        if _lacks_number(next_one, one, files) and not _is_named_last(next_one, one):
            raise _unclear_place(next_one, one, "first")
        if _lacks_number(one, next_one, files) and _is_named_last(one, next_one):
            raise _unclear_place(one, next_one, "last")


def _lacks_number(file: Path, neighbour: Path, files: Sequence[Path]) -> bool:
    """Numbers that all the files have, such as a seed, do not count."""
    numbers = {each: Counter(re.findall(r"\d+", str(each))) for each in files}
    has_only_shared = all(numbers[file] <= others for others in numbers.values())
    return has_only_shared and numbers[file] < numbers[neighbour]


def _is_named_last(file: Path, neighbour: Path) -> bool:
    own, other = (Counter(_LAST.findall(str(each).lower())) for each in (file, neighbour))
    return bool(own - other)


def _unclear_place(file: Path, neighbour: Path, expected: str) -> InputError:
    return InputError(
        f"the order of the checkpoints is unclear: {file} has no number, and may stand beside "
        f"{neighbour} only because the names were sorted. If it is the {expected} step's, list it "
        f"{expected}. Otherwise put its step's number in its name"
    )


def _by_numbers(files: Sequence[Path]) -> list[Path]:
    for spell in _SHELL_SPELLINGS:
        if (names := [spell(str(file)) for file in files]) == sorted(names):
            return sorted(files, key=lambda f: spell(re.sub(r"\d+", _padded, str(f))))
    return list(files)


def _padded(number: re.Match[str]) -> str:
    return number[0].zfill(20)


def load_weights(
    model: nn.Module, file: Path, choice: str | None = None, say: _Say = lambda _: None
) -> nn.Module:
    """Load the one set of weights in the file that fits the model, or the one that is chosen."""
    saved, wanted = read(file), model.state_dict(keep_vars=True)
    sets = _sets(saved, wanted)
    states = {label: {name: saved[key] for name, key in sets[label].items()} for label in sets}
    labels = [label for label in sets if choice is None or f".{choice}." in f".{label}."]
    if not (labels := [choice] if choice in sets else labels):
        raise InputError(f"{file} has no weights called {choice}, only {', '.join(sets)}")
    fitting: dict[str, str] = {}  # one label for each distinct content
    for label in labels:
        if all(n in states[label] and _fits(states[label][n], t) for n, t in wanted.items()):
            fitting.setdefault(digest(digests({n: states[label][n] for n in wanted})), label)
    if len(labels := list(fitting.values()) or labels[:1]) > 1:
        raise InputError(
            f"{file} holds several sets of weights ({', '.join(labels)}): choose one, as in "
            f"--weights {labels[0]}"
        )
    source = str(file) if labels[0] == "." else f"{labels[0]} in {file}"
    state = OrderedDict(states[labels[0]])
    vars(state).update(vars(wanted))  # the modules' versions, which some of them insist on
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        faults = " ".join(line.strip()[:400] for line in str(error).splitlines()[1:7])
        raise InputError(f"{source} does not fit the model. {faults}") from error
    if len(state) < len(saved) or labels[0] != ".":
        say(f"Read {source}: {len(state)} of the file's {len(saved)} tensors.")
    return model


def _sets(saved: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> dict[str, dict[str, str]]:
    """Each prefix that stands before all the model's names, or else the one before most of them.

    A set maps those names to the file's keys. It also has what is saved as part of the same module
    but is not in the model, so that loading it fails.
    """
    own = {_unwrapped(name): name for name in wanted}
    found: dict[str, dict[str, str]] = {"": {}}
    for key in sorted(saved, key=len):
        for start in (mark.end() for mark in re.finditer(r"^|[./]", key)):
            if name := key[start:] if key[start:] in wanted else own.get(_unwrapped(key[start:])):
                found.setdefault(key[:start], {}).setdefault(name, key)
    for keys in found.values():  # safetensors keeps only one name of a tensor that has several
        tied = {id(wanted[name]): key for name, key in keys.items()}
        keys |= {n: tied[id(t)] for n, t in wanted.items() if n not in keys and id(t) in tied}
    sets = {prefix: keys for prefix, keys in found.items() if len(keys) == len(wanted)}
    sets = sets or dict([max(found.items(), key=lambda item: len(item[1]))])
    taken = {key for keys in sets.values() for key in keys.values()}
    children = {name.partition(".")[0] for name in own}
    for prefix, keys in sets.items():
        dicts = {key.rpartition("/")[0] for key in keys.values()}
        for key in (key for key in saved if key.startswith(prefix) and key not in taken):
            name = _unwrapped(key.removeprefix(prefix))
            is_beside = key.rpartition("/")[0] in dicts or name.partition(".")[0] in children
            if is_beside and name != "n_averaged":  # the counter of torch's AveragedModel
                keys[name] = key
    return {prefix[:-1].replace("/", ".") or ".": keys for prefix, keys in sets.items()}


def _fits(saved: Tensor, wanted: Tensor) -> bool:
    return nn.parameter.is_lazy(wanted) or saved.shape == wanted.shape


def _unwrapped(key: str) -> str:
    """As a name, without the parts that DataParallel and torch.compile add."""
    return ".".join(part for part in re.split(r"[./]", key) if part not in ("module", "_orig_mod"))


def read(file: Path) -> dict[str, Tensor]:
    """From `torch.save` or safetensors. `{"model": {"fc.bias": t}}` has the key "model/fc.bias"."""
    refuse_if_damaged(file)
    with file.open("rb") as stream:
        start = stream.read(9)
    if is_safetensors := start[8:] == b"{":  # a JSON header, after its length
        require("pretrained", "safetensors")
    try:
        if is_safetensors:
            from safetensors.torch import load_file

            content = load_file(file)
        else:
            listed = torch.serialization.get_unsafe_globals_in_checkpoint
            objects = listed(file) if start.startswith(b"PK") else _USUAL_OBJECTS
            stand_ins: Any = [(_stand_in(name), name) for name in objects]
            with torch.serialization.safe_globals(stand_ins), file.open("rb") as stream:
                content = torch.load(stream, map_location="cpu", weights_only=True)
    except Exception as error:  # each reader has many of its own
        raise InputError(
            f"{file} is damaged, or holds something that only its own code can rebuild. "
            "Checkpoints load with weights_only=True, so save model.state_dict() with torch.save"
        ) from error
    if not (tensors := dict(_tensors_in(content, ""))):
        raise InputError(f"{file} holds no state dict: save model.state_dict(), and not the model")
    return tensors


def refuse_if_damaged(file: Path) -> None:
    """`torch.save` writes a zip archive with checksums, which `torch.load` does not check."""
    with file.open("rb") as stream, suppress(zipfile.BadZipFile, EOFError, RuntimeError, OSError):
        if stream.read(4) != b"PK\x03\x04" or not zipfile.ZipFile(stream).testzip():
            return
    raise InputError(f"{file} is damaged: it fails its checksum. Save it or copy it again")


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
