"""From options to a source, and to its classes in learning order. Nothing here needs torch."""

import re
from pathlib import Path

from cilref import splits
from cilref.commands.options import SCALES, Options
from cilref.config import InputError
from cilref.data import class_lists
from cilref.data.arrays import AVE_FILES, Arrays, Ave
from cilref.data.cifar import Cifar100, find_copy
from cilref.data.folders import Folder
from cilref.data.shapes import Shapes
from cilref.data.sources import Source, readable


def open_source(options: Options) -> Source:
    if options.data in (None, "cifar100"):
        return Cifar100()
    if options.data == "shapes":
        return Shapes()
    path = Path(options.data).expanduser()
    if not options.data or not path.exists():
        raise InputError(f"--data {options.data}: no such folder or file, nor cifar100 or shapes")
    if any((path / name).exists() for name in AVE_FILES.values()):
        return Ave(path, options.trust_pickle)
    if copy := find_copy(path):
        return Cifar100(copy)
    return Folder(path) if path.is_dir() else Arrays(path)


def chosen_classes(options: Options, source: Source) -> list[str]:
    """The classes in learning order, as many as the options or the scale ask for."""
    names = listed_classes(options, source)
    if options.class_order in (None, ("sorted",)):
        keep = options.class_order or source.fixed_protocol
        names = names if keep else [names[i] for i in splits.class_order(len(names))]
    else:
        names = _ordered(options.class_order or (), names)
    if options.classes and options.classes > len(names):
        raise InputError(f"--classes {options.classes}: {source.name} has only {len(names)} to use")
    explicit = (options.split or "b")[0].isdigit() or source.fixed_protocol
    return names[: options.classes or (None if explicit else SCALES[options.scale].classes)]


def listed_classes(options: Options, source: Source) -> list[str]:
    """The classes to choose from, sorted, so that a place in the list is an id."""
    return class_lists.read(options.class_list, source) if options.class_list else source.classes


def _ordered(order: tuple[str, ...], names: list[str]) -> list[str]:
    """The classes that `order` gives by name or by id. A pasted list such as [3, 1, 2] works."""
    words = [readable(word) for word in order]
    if not set(words) <= {*names, "names:", "ids:"}:
        words = re.findall(r"ids:|names:|[^\s,\[\]'\"]+", " ".join(words))
    meanings = {"names:": {n: n for n in names}, "ids:": {str(i): n for i, n in enumerate(names)}}
    if words and words[0] in meanings:
        meanings = {(kind := words.pop(0)): meanings[kind]}
    valid = [meaning for meaning in meanings.values() if set(words) <= meaning.keys()]
    if not valid:
        unknown = min(([w for w in words if w not in each] for each in meanings.values()), key=len)
        raise InputError(
            f"--class-order: {unknown[0]!r} is no class's name or id, or mixes the two"
        )
    if unclear := [word for word in words if valid[0][word] != valid[-1][word]]:
        raise InputError(
            f"--class-order is ambiguous: {unclear[0]} is the name of one class, and the id of the "
            f"class {valid[-1][unclear[0]]!r}. Say which with a first word, `names:` or `ids:`. "
            "Orders that PyCIL logs are ids"
        )
    if len(set(words)) < len(words):
        raise InputError("--class-order names a class twice")
    return [valid[0][word] for word in words]
