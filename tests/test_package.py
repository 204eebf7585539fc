"""The package as a whole: the direction of its imports, its promised names, and its wheel."""

import ast
import graphlib
import inspect
import pkgutil
import re
import shutil
import subprocess
import sys
import zipfile
from functools import reduce
from pathlib import Path

import documented
import pytest
import torch
from conftest import ROOT

import cilref
from cilref.cli import main
from cilref.config import Config
from cilref.learners import Learner
from cilref.networks import resnet
from cilref.samples import from_tensors
from cilref.training import Step

ROOT_OF_THE_PAPER = (
    "interactions forgetting batchnorm penalty evaluation splits config networks memory augment "
    "samples training learners"
)
ROWS = [  # of docs/equations.md
    ROOT_OF_THE_PAPER, "commands.options commands.shell", "enumeration", "data", "walkthrough",
    "backbones", "runs", "measuring", "experiments", "own_models", "reports", "reproduce",
    "commands", "factors", "tui cli __main__",
]  # fmt: skip
LAST_RELEASE = [
    line.split() for line in (ROOT / "tests/releases/0.3-names.txt").read_text().splitlines()[1:]
]
FILES = {
    ".".join(file.relative_to(ROOT / "cilref").with_suffix("").parts): file
    for file in (ROOT / "cilref").rglob("*.py")
}


def imports(file):
    """(module, name) for each import from the package, also within functions."""
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "cilref":
            for name in (alias.name for alias in node.names if alias.name != "__version__"):
                module = node.module.partition(".")[2]
                whole = f"{module}.{name}".lstrip(".")
                yield (whole if whole in FILES else module), name


def test_imports_go_one_way_and_take_no_underscored_name():
    rows = {place: i for i, places in enumerate(ROWS) for place in places.split()}

    def row(module):
        return rows.get(module, rows[module.split(".")[0]])

    for name, file in FILES.items():
        assert name.count(".") <= 1 and "unittest" not in file.read_text("utf-8"), name
        for module, imported in imports(file):
            assert row(module) <= row(name), (name, module)
            assert not imported.startswith("_"), (name, imported)
    graph = {name: {module for module, _ in imports(file)} for name, file in FILES.items()}
    graphlib.TopologicalSorter(graph).prepare()  # raises on a circle


@pytest.fixture
def find():
    """Looks a documented name up, on the kind of object that the docs mean by its first word."""
    config = Config("", (), (2,), "finetune", "resnet8w8", 2)
    learner = Learner(config, *resnet(config.backbone))
    learner.grow(2)
    images, labels = torch.zeros(2, 16, 16, 3, dtype=torch.uint8), torch.arange(2)
    step = Step(1, 0, 2, None, labels, config, from_tensors(images, labels, images, labels))
    results = cilref.load(ROOT / "tests/releases/0.3-finished")
    owners = {"self": learner, "step": step, "results": results, "tracker": cilref.Tracker}

    def look_up(name):
        first, *rest = name.split(".")
        if first == "cilref":
            return pkgutil.resolve_name(name)
        return reduce(getattr, rest, owners[first])

    return look_up


def flags_of(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    return set(re.findall(r"(?:^  |, )(--[a-z-]+)", capsys.readouterr().out, re.M))


def test_every_name_in_the_docs_exists(find):
    names = documented.names(ROOT)
    one_of_each_table = "cilref.forgetting.delta_learn cilref.memory.herd results.fall self.later"
    assert {*one_of_each_table.split(), "step.counts"} <= names
    for name in sorted(names):
        find(name)


def test_every_flag_in_the_docs_exists(capsys):
    commands = [words[1] for words in LAST_RELEASE if words[0] == "cilref"]
    known = {flag for command in commands for flag in flags_of(command, capsys)}
    shown = documented.flags(ROOT)
    assert "--scale" in shown and shown - known <= {"--help", "--version"}


def test_what_the_last_releases_docs_showed_is_still_there(find, capsys):
    """New parameters may follow the old ones, or be keywords."""
    changed = []
    for name, *words in LAST_RELEASE:
        if name == "cilref":
            command, *flags = words
            assert set(flags) <= flags_of(command, capsys), command
            continue
        found = find(name)
        if words:
            now = inspect.signature(found).parameters
            by_place = [key for key, p in now.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
            by_place = [key for key in by_place if key != "self"]
            kept = [word for word in words if word in by_place]
            if not (set(words) <= set(now) and by_place[: len(kept)] == kept):
                changed.append(f"{name} took {words}, and takes {list(now)}")
    assert not changed, "\n".join(changed)


@pytest.mark.slow
def test_the_wheel_holds_every_file():
    shutil.copytree(ROOT, "source", ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--no-deps", "./source"], check=True)
    with zipfile.ZipFile(next(Path().glob("cilref-*.whl"))) as wheel:
        wanted = [*FILES.values(), *ROOT.glob("cilref/tui/*.tcss")]
        assert {file.relative_to(ROOT).as_posix() for file in wanted} <= set(wheel.namelist())
