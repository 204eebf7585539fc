"""The playground: its numbers are those that the rules give by hand."""

import re
import subprocess
import sys

import pytest
from conftest import ROOT
from piloting import in_a_loop, ui


def interactions(text):
    return dict(re.findall(r"│I\((\w+)\) +(−?\d+) +[━ ]*│", text))


@in_a_loop
async def test_eq_2_finds_the_rules_and_eq_4_splits_them():
    nothing = dict.fromkeys(["A", "B", "C", "AB", "AC", "BC", "ABC"], "0")
    async with ui("out") as d:
        await d.sees("I(BC) = f(BC) − f(B) − f(C) + f(∅)", "= 3 − (−1) − (−1) + (−1) = 4")
        await d.sees("f(ABC)=5", "which is 2 here.")
        assert interactions(d.text) == nothing | {"A": "2", "BC": "4"}

        await d.press("1", "2", "3")  # only "B or C"
        await d.sees("= 1 − 1 − 1 + (−1) = −2", "add 2 less than their parts")
        assert interactions(d.text) == nothing | {"B": "2", "C": "2", "BC": "−2"}

        await d.press("6")
        await d.sees("B or C is halved", "min(2, 1) = 1", "forgotten = 2 − 1 = 1")
        await d.press("6", "6")
        await d.sees("reversed", "0, since the sign has changed", "forgotten = 2 − 0 = 2")
        await d.press("6")
        await d.sees("doubled", "min(2, 4) = 2", "forgotten = 2 − 2 = 0")


@in_a_loop
async def test_it_is_one_key_away_once_there_are_runs(out):
    async with ui(out) as d:
        await d.sees("finished")
        await d.press("enter", "p")
        await d.sees("This cat has three patches")
        await d.press("p", "escape")
        await d.sees("Why it forgot")


@pytest.mark.slow
def test_it_is_painted_before_torch_has_loaded():
    code = """
import asyncio, pathlib, sys
sys.modules["torch"] = None  # so that it never loads
from cilref.commands.options import Options
from cilref.tui.app import CilrefApp

async def main():
    app = CilrefApp(pathlib.Path("out"), Options())
    async with app.run_test() as pilot:
        await pilot.pause()
        text = app.export_screenshot()
        assert "ears" in text and "▀" in text and "f(ABC)=…" in text

asyncio.run(main())
"""
    subprocess.run(
        [sys.executable, "-c", f"import sys; sys.path[0] = {str(ROOT)!r}{code}"], check=True
    )
