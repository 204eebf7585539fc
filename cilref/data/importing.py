"""Running a user's file with the imports that it would get from `python FILE.py`."""

import pkgutil
import sys
from pathlib import Path
from typing import Any

from cilref.data.files import load_object, python_file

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
