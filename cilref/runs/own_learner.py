"""`--learner FILE.py:Class,name=value`: its settings, and what identifies its code."""

import ast
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

from cilref.commands.options import OWN_LEARNER
from cilref.config import InputError, digest
from cilref.data import importing
from cilref.data.importing import python_file
from cilref.runs import code_text

_PLAIN = bool, int, float, str, tuple, list, type(None)
_MAY_HAVE_DOCSTRINGS = ast.Module, ast.ClassDef, ast.FunctionDef


def name(spec: str) -> str:
    """Without the path and the label, and with the settings in one order."""
    target, settings = _parse(spec)
    settings.pop("label", None)
    path, kind = python_file(target)
    return ",".join([f"{path.name}:{kind}", *(f"{k}={v!r}" for k, v in sorted(settings.items()))])


def label(spec: str) -> str | None:
    """The short name that `,label=Text` gives it in legends and tables."""
    settings = _parse(spec)[1]
    return str(settings["label"]) if "label" in settings else None


def code(spec: str) -> str:
    """A digest of the file and of the user's modules that it imports, directly or not."""
    return digest_of(trees(spec), code_text.unparse)


def load(spec: str, planned: str | None = None) -> Any:
    """The class, or a subclass of it whose attributes have the settings' values.

    `planned` is the code's digest when the run was planned. Other code never runs under its name.
    """
    target, settings = _parse(spec)
    settings.pop("label", None)
    kind = importing.load(target)
    if planned and planned != code(spec):
        raise InputError(f"{file(spec)} has been edited since the command began: run it again")
    if not (settings and isinstance(kind, type)):
        return kind
    public = (name for name in dir(kind) if not name.startswith("_"))
    own = {
        n for base in kind.__mro__ if not base.__module__.startswith("torch") for n in vars(base)
    }
    known = {
        n: getattr(kind, n) for n in public if n in own and isinstance(getattr(kind, n), _PLAIN)
    }
    for key, value in settings.items():
        if key not in known:
            raise InputError(f"{kind.__name__} has no setting {key}, only {', '.join(known)}")
        if None not in (value, known[key]) and _sort(value) != _sort(known[key]):
            raise InputError(f"{key} of {kind.__name__} is like {known[key]!r}, not {value!r}")
    return type(kind.__name__, (kind,), {**settings, "__module__": kind.__module__})


def _parse(spec: str) -> tuple[str, dict[str, Any]]:
    """A value is a Python literal, or else text."""
    found = OWN_LEARNER.fullmatch(spec)
    assert found
    words, settings = re.split(r",(\w+)=", found[2])[1:], dict[str, Any]()
    for key, value in zip(words[::2], words[1::2], strict=True):
        if key in settings:
            raise InputError(f"--learner {spec} sets {key} twice")
        settings[key] = value
        with suppress(ValueError, SyntaxError, TypeError):
            settings[key] = ast.literal_eval(value)
    return found[1], settings


def file(spec: str) -> Path:
    return python_file(_parse(spec)[0])[0]


def _sort(value: Any) -> type:
    return {int: float, list: tuple}.get(type(value), type(value))


def digest_of(trees: list[ast.Module], unparse: Callable[[ast.Module], str]) -> str:
    digests = [digest(unparse(tree)) for tree in trees]
    return digest(digests) if digests[1:] else digests[0]


def trees(spec: str) -> list[ast.Module]:
    """Of the file, and then of the user's modules that it imports."""
    paths = [file(spec).resolve()]
    found = []
    for path in paths:  # it grows as imports are found
        found.append(_tree(path))
        imported = _imported_files(found[-1], path, paths[0].parent)
        paths += [other for other in dict.fromkeys(imported) if other not in paths]
    return found


def _tree(file: Path) -> ast.Module:
    """Its code, without comments, docstrings and layout."""
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{file} failed to load: {type(error).__name__}: {error}") from error
    for node in ast.walk(tree):
        if isinstance(node, _MAY_HAVE_DOCSTRINGS) and ast.get_docstring(node):
            del node.body[0]
    return tree


def _imported_files(tree: ast.Module, file: Path, home: Path) -> Iterator[Path]:
    """The files that its import statements name, but for cilref and what is installed."""
    folders = [home, *(Path(entry).resolve() for entry in sys.path)]
    own = [folder for folder in folders if not _is_installed(folder)]
    for node in ast.walk(tree):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        package, level = getattr(node, "module", None) or "", getattr(node, "level", 0)
        names = [f"{package}.{alias.name}".strip(".").split(".") for alias in node.names]
        for folder, words in product([file.parents[level - 1]] if level else own, names):
            for depth in range(len(words) if words[0] != "cilref" else 0):
                path = folder.joinpath(*words[: depth + 1])
                yield from filter(Path.is_file, [path.with_suffix(".py"), path / "__init__.py"])


def _is_installed(folder: Path) -> bool:
    return folder.name in ("site-packages", "dist-packages") or (folder / "os.py").exists()
