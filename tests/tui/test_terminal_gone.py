"""The terminal UI in a real terminal that goes away."""

import os
import subprocess
import sys

import pytest
from conftest import ROOT


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="it needs a pseudo-terminal")
def test_it_ends_when_its_terminal_goes_away_with_no_signal():
    ours, theirs = os.openpty()  # it is no controlling terminal, so closing it sends no signal
    command = [sys.executable, ROOT / "run.py", "tui"]
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    process = subprocess.Popen(command, start_new_session=True, **streams)
    try:
        os.close(theirs)
        drawn = b""
        while b"toy network" not in drawn:
            drawn += os.read(ours, 4096)
        os.close(ours)
        assert process.wait(60) == 129
    finally:
        process.kill()
        process.wait()
