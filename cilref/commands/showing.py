"""What commands print before and after their runs: the download, and the report."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.console import Console

from cilref.commands.options import Options
from cilref.config import InputError
from cilref.data import cifar
from cilref.reports import saving, terminal
from cilref.reports.blocks import Report, printable

BAD_INPUT = InputError, PermissionError, NotADirectoryError, FileNotFoundError, FileExistsError


def say(console: Console, text: str) -> None:
    """Names from users' files stay text, and a long path stays on one line."""
    console.print(*printable(text.split("\n")), sep="\n", soft_wrap=True)


def needs_download(options: Options) -> bool:
    return options.data in (None, "cifar100") and not cifar.on_disk()


def with_data(options: Options, console: Console) -> Options:
    """Fetch CIFAR-100 if it is wanted. A demo that didn't ask for it by name can do without."""
    if needs_download(options):
        console.print("Downloading CIFAR-100 (169 MB). --data shapes needs no download.")
        try:
            cifar.download()
        except InputError as error:
            if options.data or options.scale != "demo":
                raise
            say(console, f"{error}\nRunning on shapes instead.")
            return replace(options, data="shapes")
    return options


def show(report: Report, console: Console, out: Path | None = None, picture: Any = None) -> None:
    """Print the report. Given a folder, save it there whole."""
    console.print("", terminal.draw_report(report))
    if out is None:
        return
    saving.save(report, out, picture)
    stem = out / report.stem
    kinds = "json,csv,png" if saving.can_plot() else "json,csv"
    say(console, f"Saved the whole report as {stem}.{{{kinds}}}, and each piece in {stem}/")
    if not saving.can_plot():
        say(console, 'For PNG and PDF too, install the plots extra: pip install ".[plots]"')
