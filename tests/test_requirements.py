"""What is imported is declared, and the oldest versions that are declared work."""

import ast
import re
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import pytest
from conftest import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
REQUIRED, EXTRAS = PROJECT["dependencies"], PROJECT["optional-dependencies"]
OPTIONAL = [
    r for extra in ("plots", "pretrained", "factors") for r in EXTRAS[extra] if "[" not in r
]
MODULES = {"pillow": "PIL", "scikit-learn": "sklearn"}  # that are not named as their package
AT_THE_FLOORS = (  # between them, these use every dependency
    "test_interactions.py enumeration/test_classifiers.py commands/test_workers.py "
    "data/test_folders.py data/test_augment.py factors "
    "reports tui/test_screens.py tui/test_jobs.py::test_launching"
).split()


def modules(requirements):
    names = (re.match(r"[\w-]+", requirement)[0] for requirement in requirements)
    return {MODULES.get(name, name) for name in names}


def test_whatever_is_imported_is_declared():
    imported = set()
    for file in (ROOT / "cilref").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.partition(".")[0])
    imported -= {"cilref", *sys.stdlib_module_names}
    assert imported == modules([*REQUIRED, *OPTIONAL])
    listed = (ROOT / "requirements.txt").read_text("utf-8").split()
    assert listed == [*REQUIRED, "pytest", "pytest-xdist"]


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info >= (3, 12), reason="the oldest releases are for Python 3.11")
def test_the_oldest_versions_work():
    """On Linux, they take about 7 GB."""
    venv.create("floors", with_pip=True)
    python = Path("floors", "Scripts" if sys.platform == "win32" else "bin", "python").absolute()
    floors = [r.replace(">=", "==") for r in (*REQUIRED, *OPTIONAL)]
    install = [python, "-m", "pip", "install", "--no-compile", "pytest", "pytest-xdist"]
    subprocess.run([*install, *floors], check=True)
    tests = [f"tests/{name}" for name in AT_THE_FLOORS]
    subprocess.run([python, "-m", "pytest", "-n0", *tests], cwd=ROOT, check=True)
