"""The package as a whole: the direction of its imports, its promised names, and its wheel."""

import ast
import graphlib
import shutil
import subprocess
import sys
import zipfile
from importlib import import_module
from pathlib import Path

import pytest
from conftest import ROOT

ROOT_OF_THE_PAPER = (
    "interactions forgetting batchnorm penalty evaluation splits config networks memory augment "
    "samples training learners"
)
ROWS = [  # of docs/equations.md
    ROOT_OF_THE_PAPER, "commands.options commands.shell", "enumeration", "data", "walkthrough",
    "backbones", "runs", "measuring", "experiments", "own_models", "reports", "reproduce",
    "commands", "factors", "tui cli __main__",
]  # fmt: skip
PUBLIC = {  # what the docs have promised to keep
    "interactions": "log_odds harsanyi_literal harsanyi subset_sums salient matching_error "
    "normaliser orders mask cells patch_variables",
    "forgetting": "forgotten_and_preserved mean_by_order mean_over_steps delta_forget strength "
    "totals shares forgetting_measure best_and_final newly_learned mean_learned delta_learn",
    "penalty": "output_change order_weights interaction_loss penalised_loss",
    "splits": "class_order step_sizes step_classes split_name draw_patches",
    "learners": "Learner distillation align Finetune LwF ICaRL WA DER MEMO FOSTER TagFex DSAL",
    "networks": "Network linear frozen_copy trainable_copy",
    "training": "Schedule Step fit",
    "memory": "herd",
    "config": "InputError Config",
    "cli": "main",
}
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


def test_public_names_are_still_there():
    for module, names in PUBLIC.items():
        assert set(names.split()) <= set(dir(import_module(f"cilref.{module}")))


@pytest.mark.slow
def test_the_wheel_holds_every_file():
    shutil.copytree(ROOT, "source", ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--no-deps", "./source"], check=True)
    with zipfile.ZipFile(next(Path().glob("cilref-*.whl"))) as wheel:
        wanted = [*FILES.values(), *ROOT.glob("cilref/tui/*.tcss")]
        assert {file.relative_to(ROOT).as_posix() for file in wanted} <= set(wheel.namelist())
