"""From options to a source, and to its classes in learning order. Nothing here needs torch."""

import re
from pathlib import Path

from cilref import splits
from cilref.commands.options import SCALES, Options
from cilref.config import InputError
from cilref.data import class_lists
from cilref.data.arrays import Arrays
from cilref.data.ave import AVE_FILES, Ave
from cilref.data.cifar import Cifar100, find_copy
from cilref.data.folders import Folder
from cilref.data.shapes import Shapes
from cilref.data.sources import Source
from cilref.data.text import readable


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
    copy = find_copy(path)
    if copy:
        return Cifar100(copy)
    return Folder(path) if path.is_dir() else Arrays(path)


def chosen_classes(options: Options, source: Source) -> list[str]:
    """The classes in learning order, as many as the options or the scale ask for."""
    names = _in_learning_order(listed_classes(options, source), options, source)
    if options.classes and options.classes > len(names):
        raise InputError(f"--classes {options.classes}: {source.name} has only {len(names)} to use")
    if options.classes:
        return names[: options.classes]
    split_has_sizes = options.split and options.split[0].isdigit()  # as 5+2+1 has
    if split_has_sizes or source.fixed_protocol:
        return names
    return names[: SCALES[options.scale].classes]


def listed_classes(options: Options, source: Source) -> list[str]:
    """The classes to choose from, sorted, so that a place in the list is an id."""
    return class_lists.read(options.class_list, source) if options.class_list else source.classes


def _in_learning_order(names: list[str], options: Options, source: Source) -> list[str]:
    if options.class_order is None and not source.fixed_protocol:
        return [names[i] for i in splits.class_order(len(names))]
    if options.class_order is None or options.class_order == ("sorted",):
        return names
    return _ordered(options.class_order, names)


def _words_of(order: tuple[str, ...], names: list[str]) -> list[str]:
    """A pasted list such as [3, 1, 2] is taken apart."""
    words = [readable(word) for word in order]
    if set(words) <= {*names, "names:", "ids:"}:
        return words
    return re.findall(r"ids:|names:|[^\s,\[\]'\"]+", " ".join(words))


def _ordered(order: tuple[str, ...], names: list[str]) -> list[str]:
    """The classes that `order` gives by name or by id. A first word may say which."""
    words = _words_of(order, names)
    by_name = {name: name for name in names}
    by_id = {str(i): name for i, name in enumerate(names)}
    meanings = [by_name, by_id]
    if words and words[0] in ("names:", "ids:"):
        meanings = [by_name if words[0] == "names:" else by_id]
        words = words[1:]
    valid = [meaning for meaning in meanings if set(words) <= meaning.keys()]
    if not valid:
        unknown = min(([w for w in words if w not in each] for each in meanings), key=len)
        raise InputError(
            f"--class-order: {unknown[0]!r} is no class's name or id, or mixes the two"
        )
    unclear = [word for word in words if valid[0][word] != valid[-1][word]]
    if unclear:
        raise InputError(
            f"--class-order is ambiguous: {unclear[0]} is the name of one class, and the id of the "
            f"class {valid[-1][unclear[0]]!r}. Say which with a first word, `names:` or `ids:`. "
            "Orders that PyCIL logs are ids"
        )
    if len(set(words)) < len(words):
        raise InputError("--class-order names a class twice")
    return [valid[0][word] for word in words]
