"""What a tracker shows while it measures: a bar on a terminal, and a word when it will be long."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from math import comb
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn
from torch import Tensor

from cilref.config import Probing
from cilref.measuring.measurers import Foreign
from cilref.runs.progress import Listener, duration

LONG = 120  # seconds for a step
_LONG_PROBE = 10  # seconds, past which the first probe is not waited for


@contextmanager
def showing(network: Foreign, x: Tensor, probing: Probing, t: int) -> Iterator[Listener]:
    """Gives the listener for the events of step t. x is any one input."""
    console, said = Console(stderr=True, markup=False, highlight=False), False
    columns = SpinnerColumn(), TextColumn("{task.description}"), BarColumn(20)
    bar = Progress(
        *columns,
        TextColumn("{task.fields[left]}"),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )
    task = bar.add_task(f"cilref measures step {t}", total=1, left="")

    def expect(seconds: float, about: str) -> None:
        nonlocal said
        bar.update(task, left=f"{about} {duration(seconds)} left")
        if seconds > LONG and not said:
            said = True
            console.print(
                f"cilref: measuring step {t} will take {about} {duration(seconds)}. To shorten it, "
                "give the Tracker a low max_order, such as 3, or fewer probes or variables.",
                soft_wrap=True,
            )

    def listen(event: dict[str, Any]) -> None:
        if event["event"] == "progress":
            bar.update(task, completed=event["done"])
            expect(event["left"], "about")

    with bar:
        if probing.probes and (seconds := _seconds_a_probe(network, x, probing)) > _LONG_PROBE:
            expect(seconds * probing.probes * t, "up to")
        yield listen


def _seconds_a_probe(network: Foreign, x: Tensor, probing: Probing) -> float:
    """From one timed batch. Where masked images can share activations, it takes far less."""
    passes = sum(comb(len(probing.patches), m) for m in range(probing.orders + 1))
    with network.called(x) as (f, _):
        began = time.monotonic()
        f(x.expand(8, *x.shape)).cpu()
        return passes * (time.monotonic() - began) / 8
