"""The names that the user docs show, each as a path such as cilref.memory.herd or results.fm."""

import builtins
import re
from pathlib import Path

MODULES = "interactions forgetting penalty evaluation splits samples learners networks training"
_OWNERS = "|".join([*MODULES.split(), "results", "tracker", "step", "self"])
_FILE = re.compile(r"\.(py|md|json|png|csv)$")


def pages(root: Path) -> dict[str, str]:
    """The changelog is left out, since it may name what is gone."""
    files = [root / "README.md", *(root / "docs").glob("*.md")]
    return {file.stem: file.read_text("utf-8") for file in files if file.stem != "changelog"}


def names(root: Path) -> set[str]:
    text = pages(root)
    found = {name for page in text.values() for name in _mentioned(page)}
    for _, _, cell in _table(text["equations"], "Paper"):
        module = _code(cell)[0].partition(".")[0]
        found |= {f"cilref.{module}.{name.rpartition('.')[2]}" for name in _code(cell)}
    for where, cell in _table(text["library"], "Where"):
        found |= _public(_code(where)[0], cell)
    for keys, _ in _table(text["runs"], "Key"):
        found |= {f"results.{key}" for key in _code(keys)}
    for cell in re.findall(r"^\| (`(?:grow|loss|learn|first)\b.*?) \|", text["learners"], re.M):
        found |= {f"self.{name}" for name in _code(cell)}
    return {name for name in found if not _FILE.search(name)}


def flags(root: Path) -> set[str]:
    """Those that stand alone in the text, and those of our commands in examples."""
    found = set()
    for page in pages(root).values():
        spans = re.findall(r"`(--[^`]*)`", page)
        commands = re.findall(r"run\.py ([^#`\n]*)", page.replace("\\\n", " "))
        found.update(re.findall(r"(?<!\S)--[a-z][a-z-]*", " ".join(spans + commands)))
    return found


def _mentioned(page: str) -> set[str]:
    found = set(re.findall(r"(?<![\w/.])cilref(?:\.\w+)+", page))
    for module, imported in re.findall(r"^from (cilref\S*) import (.*)", page, re.M):
        found |= {f"{module}.{name}" for name in imported.split(", ")}
    for owner, name in re.findall(rf"`({_OWNERS})\.(\w+)", page):
        found.add(f"cilref.{owner}.{name}" if owner in MODULES.split() else f"{owner}.{name}")
    return found


def _public(module: str, cell: str) -> set[str]:
    """A row of library.md's last table."""
    own = [name for name in _code(cell) if "." not in name and not hasattr(builtins, name)]
    return {f"{module}.{name}" for name in own}


def _table(page: str, first_heading: str) -> list[list[str]]:
    """The cells of each row of the tables whose header begins so."""
    bodies = re.findall(rf"^\| {first_heading} \|.*\n.*\n((?:\|.*\n)+)", page, re.M)
    assert bodies, f"there is no table that begins with {first_heading}"
    return [re.split(r"(?<!\\)\|", row)[1:-1] for row in "".join(bodies).splitlines()]


def _code(cell: str) -> list[str]:
    return re.findall(r"`([\w.]+)[^`]*`", cell)
