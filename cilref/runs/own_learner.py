"""`--learner FILE.py:Class,name=value`: its settings, and what identifies its code."""

import ast
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from cilref.config import OWN_LEARNER, InputError, digest
from cilref.files import load_object, python_file

_PLAIN = bool, int, float, str, tuple, list, type(None)


def name(spec: str) -> str:
    """Without the path, and with the settings in one order."""
    target, settings = _parse(spec)
    file, kind = python_file(target)
    return ",".join([f"{file.name}:{kind}", *(f"{k}={v!r}" for k, v in sorted(settings.items()))])


def code(spec: str) -> str:
    """A digest of the file, without its comments, docstrings and layout."""
    try:
        tree = ast.parse((file := _file(spec)).read_bytes())
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{file} failed to load: {type(error).__name__}: {error}") from error
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(
            node
        ):
            del node.body[0]
    return digest(ast.unparse(tree))


def text(spec: str) -> str:
    """A digest of all the file's lines, by which release 0.1 named its runs."""
    return digest(repr(_file(spec).read_bytes().splitlines()))


def load(spec: str) -> Any:
    """The class, or a subclass of it whose attributes have the settings' values."""
    target, settings = _parse(spec)
    kind = load_object(target)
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


def _file(spec: str) -> Path:
    return python_file(_parse(spec)[0])[0]


def _sort(value: Any) -> type:
    return {int: float, list: tuple}.get(type(value), type(value))
