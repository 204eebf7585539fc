"""Catastrophic forgetting, explained by exact interactions between image patches.

Names load on first use, so that `--help` and the terminal UI start without torch.
docs/library.md lists the public interface.
"""

from importlib import import_module
from typing import Any

__version__ = "0.4.0"

_MODULES = (
    "interactions forgetting penalty evaluation splits samples learners networks training memory "
    "config"
).split()
_NAMES = {
    "extract_interactions": "enumeration.extracting",
    "draw_interactions": "reports.explaining",
    "Tracker": "own_models.tracker",
    "analyze": "own_models.analysis",
    "compare": "reports.comparison",
    "load": "runs.store",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"cilref.{name}")
    if name in _NAMES:
        return getattr(import_module(f"cilref.{_NAMES[name]}"), name)
    raise AttributeError(f"module 'cilref' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*_MODULES, *_NAMES]
