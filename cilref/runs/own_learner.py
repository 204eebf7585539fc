"""`--learner FILE.py:Class,name=value`: its name, its settings, and its class."""

import ast
import re
from pathlib import Path
from typing import Any

from cilref.commands.options import OWN_LEARNER
from cilref.config import InputError
from cilref.data import importing
from cilref.runs import code_digest

_PLAIN = bool, int, float, str, tuple, list, type(None)


def name(spec: str) -> str:
    """Without the path and the label, and with the settings in one order."""
    target, settings = _parse(spec)
    settings.pop("label", None)
    path, class_name = importing.python_file(target)
    words = [f"{key}={value!r}" for key, value in sorted(settings.items())]
    return ",".join([f"{path.name}:{class_name}", *words])


def label(spec: str) -> str | None:
    """The short name that `,label=Text` gives it in legends and tables."""
    _, settings = _parse(spec)
    return str(settings["label"]) if "label" in settings else None


def file(spec: str) -> Path:
    target, _ = _parse(spec)
    path, _ = importing.python_file(target)
    return path


def code(spec: str) -> str:
    """The digest that identifies its code."""
    return code_digest.of_file(file(spec))


def ancestors(spec: str) -> set[str]:
    """The names of the classes that it extends, read from the user's code without running it."""
    parents: dict[str, list[str]] = {}
    for tree in code_digest.syntax_trees(file(spec)):
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                bases = [ast.unparse(base).rpartition(".")[2] for base in node.bases]
                parents.setdefault(node.name, []).extend(bases)
            elif isinstance(node, ast.alias) and node.asname:
                parents.setdefault(node.asname, []).append(node.name)
    _, name = importing.python_file(_parse(spec)[0])
    found = list(parents.get(name, []))
    for each in found:  # it grows as parents are found
        found += [parent for parent in parents.get(each, []) if parent not in found]
    return set(found)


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
    _check(settings, kind)
    return type(kind.__name__, (kind,), {**settings, "__module__": kind.__module__})


def _parse(spec: str) -> tuple[str, dict[str, Any]]:
    """Its FILE.py:Class, and its settings."""
    found = OWN_LEARNER.fullmatch(spec)
    assert found
    target, rest = found.groups()
    words = re.split(r",(\w+)=", rest)[1:]  # a key, its value, the next key, and so on
    settings: dict[str, Any] = {}
    for key, text in zip(words[::2], words[1::2], strict=True):
        if key in settings:
            raise InputError(f"--learner {spec} sets {key} twice")
        settings[key] = _literal_or_text(text)
    return target, settings


def _literal_or_text(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return text


def _check(settings: dict[str, Any], kind: type) -> None:
    defaults = _settable(kind)
    for key, value in settings.items():
        if key not in defaults:
            raise InputError(f"{kind.__name__} has no setting {key}, only {', '.join(defaults)}")
        default = defaults[key]
        if None not in (value, default) and _broad_type(value) != _broad_type(default):
            raise InputError(f"{key} of {kind.__name__} is like {default!r}, not {value!r}")


def _settable(kind: type) -> dict[str, Any]:
    """The public class attributes that have plain values, but for those of torch's modules."""
    bases = [base for base in kind.__mro__ if not base.__module__.startswith("torch")]
    keys = {key for base in bases for key in vars(base) if not key.startswith("_")}
    values = {key: getattr(kind, key) for key in sorted(keys)}
    return {key: value for key, value in values.items() if isinstance(value, _PLAIN)}


def _broad_type(value: Any) -> type:
    """An int may stand for a float, and a list for a tuple."""
    return {int: float, list: tuple}.get(type(value), type(value))
