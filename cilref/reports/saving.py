"""A report as files: JSON, CSV and LaTeX and, with the `plots` extra, PNG and PDF."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from cilref.reports import latex
from cilref.reports.blocks import Report


def can_plot() -> bool:
    return bool(find_spec("matplotlib"))


def save(report: Report, folder: Path, picture: Any = None) -> None:
    report.save(folder)
    latex.save(report, folder)
    if can_plot():
        from cilref.reports import figures

        figures.save_all(report, folder, picture)
