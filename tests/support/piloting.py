"""Driving the terminal UI by keys."""

import asyncio
import inspect
import re
import shutil
import time
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from conftest import SMALL

from cilref.cli import main
from cilref.commands.options import Options
from cilref.tui import jobs
from cilref.tui.app import CilrefApp

every_size = pytest.mark.parametrize(
    "size",
    [(80, 24), *(pytest.param(size, marks=pytest.mark.slow) for size in [(60, 20), (140, 45)])],
    ids=str,
)


@pytest.fixture(scope="session")
def recorded(tmp_path_factory, npz):
    out = tmp_path_factory.mktemp("recorded")
    data = shutil.copy(npz, out / "[b]x.npz")
    runs = {
        "a": ["--variables", "12"],
        "b": ["--variables", "12", "--learner", "lwf"],
        "c": ["--split", "4+4"],
    }
    for name, flags in runs.items():
        words = ["--data", str(data), "--split", "4+2+2", *SMALL, *flags]
        assert main(["train", *words, "--out", str(out / name)]) == 0
    return out


@pytest.fixture
def out(recorded):
    return Path(shutil.copytree(recorded, "out"))


class Driver:
    def __init__(self, pilot):
        self.pilot = pilot
        self.app = pilot.app
        self.press = pilot.press

    @property
    def text(self):
        return "\n".join(strip.text for strip in self.app.screen._compositor.render_strips())

    @property
    def words(self):
        """The text with single spaces, however it wraps. That of each panel follows by itself."""
        lines = self.text.splitlines()
        parts = list(lines)
        for panel in self.app.screen.query("Panel"):
            box = panel.content_region
            parts += [line[box.x : box.right] for line in lines[max(box.y, 0) : box.bottom]]
        return " ".join(" ".join(parts).split())

    async def until(self, condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline, self.text
            await self.pilot.pause(0.03)

    async def sees(self, *texts):
        await self.until(lambda: all(text in self.words for text in texts))

    def orders(self):
        """Those that the chart of shares has a line for."""
        return [int(m) for m in re.findall(r"(?:^|│) +~?(\d+) +\d\.\d+\S* +\d+%", self.text, re.M)]


@asynccontextmanager
async def ui(out, size=(80, 24), **options):
    app = CilrefApp(Path(out), Options(**options))
    app.animation_level = "none"
    try:
        async with app.run_test(size=size, notifications=True) as pilot:
            yield Driver(pilot)
    finally:
        for job in app.jobs:
            job.stop()


def in_a_loop(test):
    def run(**fixtures):
        asyncio.run(test(**fixtures))

    run.__signature__ = inspect.signature(test)
    return run


@pytest.fixture
def launched(monkeypatch):
    """The commands that would have started."""
    commands = []
    monkeypatch.setattr(jobs.Job, "start", lambda job: commands.append(job.words))
    return commands
