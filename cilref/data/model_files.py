"""Which files hold a pretrained model, and a name for their content. No torch here."""

import hashlib
from functools import cache
from pathlib import Path

from cilref.commands.options import WEIGHT_FILES
from cilref.config import digest

HUB_FILES = ("model.safetensors", "pytorch_model.bin")  # their config.json lies beside them


def model_files(path: Path) -> list[Path]:
    """The weights that this file or folder stands for, and the files that describe them."""
    if not path.is_file():
        endings = (*WEIGHT_FILES, "config.json")
        return sorted(file for ending in endings for file in path.glob(f"*{ending}"))
    if path.name in HUB_FILES:
        return sorted([path, *path.parent.glob("*config.json")])
    return [path]


def model_digest(path: Path) -> str:
    return digest([_content(file, file.stat().st_mtime_ns) for file in model_files(path)])


@cache
def _content(file: Path, modified: int) -> str:
    """`modified` only keeps the cache fresh."""
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
