"""What commands share: fetching CIFAR-100 first, and showing and saving a report last."""

import re
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rich.console import Console

from cilref.config import InputError, Options
from cilref.data import cifar
from cilref.files import preload, replacing
from cilref.reports import latex, terminal
from cilref.reports.report import Report, Table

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


def show(
    report: Report,
    console: Console,
    out: Path | None = None,
    picture: Any = None,
    brief: Report | None = None,
) -> None:
    """In the terminal, or its `brief` in its place. Given a folder, it is saved there whole."""
    console.print("", terminal.draw_report(brief or report))
    if out is None:
        return
    pieces, kinds = report.save(out)[0].with_suffix(""), "json,csv"
    for stale in pieces.glob("*"):
        if re.fullmatch(r"\d+-(table\.tex|chart\.pdf)", stale.name):
            stale.unlink()
    if can_plot():
        preload("matplotlib.figure")
        from cilref.reports import figures

        figures.save(report, out / f"{pieces.name}.png", picture)
        kinds += ",png"
    for number, block in enumerate(report.blocks, 1):
        if isinstance(block, Table):
            with replacing(pieces / f"{number}-table.tex") as stream:
                stream.write(latex.tabular(block).encode(errors="replace"))
        elif can_plot():
            figures.save_alone(block, pieces / f"{number}-chart.pdf")
    console.print(f"Saved {pieces}.{{{kinds}}}, and each piece in {pieces}/", soft_wrap=True)
    if not can_plot():
        console.print('For PNG and PDF too, install the plots extra: pip install ".[plots]"')


def can_plot() -> bool:
    return bool(find_spec("matplotlib"))
