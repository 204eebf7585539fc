"""A command line to show to the user, who may paste it into their shell."""

import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path


def command(words: Sequence[str]) -> str:
    """The command line as the user would type it."""
    program = "python run.py" if Path(sys.argv[0]).name == "run.py" else "cilref"
    quote = _quote_for_windows if sys.platform == "win32" else shlex.quote
    return " ".join([program, *map(quote, words)])


def _quote_for_windows(word: str) -> str:
    """`subprocess.list2cmdline` would leave & and brackets bare, for the shell to act on."""
    if re.fullmatch(r"[\w+=:./\\-]+", word):
        return word
    doubled = re.sub(r'(\\+)(?="|\Z)', r"\1\1", word)  # backslashes escape only before a quote
    return '"' + doubled.replace('"', '""') + '"'
