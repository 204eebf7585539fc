"""What a tracker shows while it measures: a bar on a terminal, and a word when it will be long."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

from cilref.runs.progress import Listener, duration

LONG = 120  # seconds for a step


@contextmanager
def showing(t: int) -> Iterator[Listener]:
    """Gives the listener for the events of step t."""
    console = Console(stderr=True, markup=False, highlight=False)
    bar = Progress(
        SpinnerColumn(),
        TextColumn("{task.description}"),
        BarColumn(20),
        TextColumn("{task.fields[left]}"),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )
    task = bar.add_task(f"cilref measures step {t}", total=1, left="")
    has_warned = False

    def listen(event: dict[str, Any]) -> None:
        nonlocal has_warned
        if event["event"] != "progress":
            return
        left = duration(event["left"])
        bar.update(task, completed=event["done"], left=f"about {left} left")
        if event["left"] > LONG and not has_warned:
            has_warned = True
            console.print(
                f"cilref: measuring step {t} will take about {left}. To shorten it, give the "
                "Tracker a low max_order, such as 3, or fewer probes or variables.",
                soft_wrap=True,
            )

    with bar:
        yield listen
