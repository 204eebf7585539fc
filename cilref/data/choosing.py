"""From options to a source, and to its classes in learning order. Nothing here needs torch."""

import re
from pathlib import Path

from cilref import splits
from cilref.config import SCALES, InputError, Options
from cilref.data.arrays import Arrays
from cilref.data.ave_files import Ave, is_ave
from cilref.data.cifar import Cifar100, find_copy
from cilref.data.folders import Folder
from cilref.data.shapes import Shapes
from cilref.data.sources import Source, normal


def open_source(options: Options) -> Source:
    if options.data in (None, "cifar100"):
        return Cifar100()
    if options.data == "shapes":
        return Shapes()
    path = Path(options.data).expanduser()
    if not options.data or not path.exists():
        raise InputError(f"--data {options.data}: no such folder or file, nor cifar100 or shapes")
    if is_ave(path):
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
    return _listed(options.class_list, source) if options.class_list else source.classes


def _listed(file: str, source: Source) -> list[str]:
    """A line is a class's name, or holds one, as `train/n01440764/1.JPEG 0` does."""
    try:
        lines = normal(Path(file).expanduser().read_text(encoding="utf-8-sig")).splitlines()
    except (OSError, UnicodeError) as error:
        raise InputError(f"--class-list {file} is not a readable UTF-8 file: {error}") from error
    known, chosen = set(source.classes), set()
    for number, line in enumerate(lines, 1):
        words = [line.strip(), line.strip(' \t",;'), *re.split(r'[\s/\\,;"]+', line)]
        if name := next((word for word in words if word in known), None):
            chosen.add(name)
        elif words[1] and not words[1].startswith("#"):
            raise InputError(f"{file}, line {number}: {line!r} names no class of {source.name}")
    if len(chosen) < 2:
        raise InputError(f"{file} names fewer than two classes")
    return [name for name in source.classes if name in chosen]


def _ordered(order: tuple[str, ...], names: list[str]) -> list[str]:
    """Names or, failing that, ids in the sorted classes. A pasted list such as [3, 1, 2] works."""
    words = [normal(word) for word in order]
    if not set(words) <= set(names):
        words = re.findall(r"[^\s,\[\]'\"]+", " ".join(words))
    if not set(words) <= set(names):
        ids = {str(i): name for i, name in enumerate(names)}
        if unknown := [word for word in words if word not in ids]:
            word = next((word for word in unknown if word not in names), unknown[0])
            raise InputError(f"--class-order: {word!r} is no class's name or id, or mixes the two")
        words = [ids[word] for word in words]
    if len(set(words)) < len(words):
        raise InputError("--class-order names a class twice")
    return words
