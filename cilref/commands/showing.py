"""What commands share: fetching CIFAR-100 first, and showing and saving a report last."""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rich.console import Console

from cilref.config import InputError, Options
from cilref.data import cifar
from cilref.reports import terminal
from cilref.reports.report import Report

BAD_INPUT = InputError, PermissionError, NotADirectoryError, FileNotFoundError, FileExistsError


def with_data(options: Options, console: Console) -> Options:
    """Fetch CIFAR-100 if it is wanted. A demo that didn't ask for it by name can do without."""
    if options.data in (None, "cifar100") and not cifar.on_disk():
        console.print("Downloading CIFAR-100 (169 MB). --data shapes needs no download.")
        try:
            cifar.download()
        except InputError as error:
            if options.data or options.scale != "demo":
                raise
            console.print(f"{error}\nRunning on shapes instead.", style="yellow", soft_wrap=True)
            return replace(options, data="shapes")
    return options


def show(report: Report, console: Console, out: Path | None = None, picture: Any = None) -> None:
    """In the terminal and, given a folder, as JSON, CSV and PNG."""
    console.print("", terminal.draw_report(report))
    if out is None:
        return
    files = report.save(out)
    if can_plot():
        from cilref.reports import figures

        files.append(files[0].with_suffix(".png"))
        figures.save(report, files[-1], picture)
    else:
        console.print('For a PNG too, install the plots extra: pip install ".[plots]"')
    console.print("\n".join(f"Saved {file}" for file in files), soft_wrap=True)


def can_plot() -> bool:
    return bool(find_spec("matplotlib"))
