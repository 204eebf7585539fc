"""Running a user's file with the imports that it would get from `python FILE.py`."""

import importlib.util
import pkgutil
import sys
from pathlib import Path
from typing import Any

from cilref.config import InputError, digest

_KEPT = {"__main__", "cilref", *sys.stdlib_module_names}


def load(spec: str) -> Any:
    """`my_file.py:name`. The modules beside the file go before installed ones of the same name."""
    folder = python_file(spec)[0].resolve().parent
    sys.path.insert(0, str(folder))
    for beside in pkgutil.iter_modules([str(folder)]):
        if beside.name not in _KEPT and _was_imported_from_elsewhere(beside.name, folder):
            _forget(beside.name)
    return load_object(spec)


def _was_imported_from_elsewhere(name: str, folder: Path) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None)
    own = folder / f"{name}.py", folder / name / "__init__.py"
    return file is not None and Path(file).resolve() not in [path.resolve() for path in own]


def _forget(package: str) -> None:
    """Code that has already imported it keeps what it has."""
    for name in list(sys.modules):
        if name.partition(".")[0] == package:
            del sys.modules[name]


def require(extra: str, module: str) -> None:
    """Refuse to go on without this module, which that optional extra installs."""
    if not importlib.util.find_spec(module):
        raise InputError(f'this needs {module}, from an extra: pip install ".[{extra}]"')


def python_file(spec: str) -> tuple[Path, str]:
    """`my_file.py:name` -> the file, which exists, and the name."""
    file, _, name = spec.rpartition(":")
    if not file.endswith(".py"):
        raise InputError(f"{spec!r} is not of the form FILE.py:name")
    path = Path(file).expanduser()
    if not path.is_file():
        raise InputError(f"there is no file {file}")
    return path, name


def load_object(spec: str) -> Any:
    """Run `my_file.py:name`. Only a command line may name it, never a run folder."""
    path, name = python_file(spec)
    found = importlib.util.spec_from_file_location(f"user_{digest(str(path.resolve()))}", path)
    assert found
    module = importlib.util.module_from_spec(found)
    sys.modules[found.name] = module
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))  # never a stale .pyc
    except Exception as error:
        raise InputError(f"{path} failed to load: {type(error).__name__}: {error}") from error
    if not hasattr(module, name):
        raise InputError(f"{path} defines no {name}")
    return getattr(module, name)
