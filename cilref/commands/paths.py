"""Paths on the command line. We expand ~ and patterns, since Windows leaves that to us."""

import argparse
import glob
import os
from pathlib import Path
from typing import Any


class Paths(argparse.Action):
    """Takes paths, and expands the patterns among them."""

    def __call__(self, parser: Any, arguments: Any, words: Any, flag: str | None = None) -> None:
        setattr(arguments, self.dest, [Path(match) for word in words for match in _matches(word)])


class MorePaths(argparse.Action):
    """The same, but it adds them to those that were given before, and keeps each word's type."""

    def __call__(self, parser: Any, arguments: Any, words: Any, flag: str | None = None) -> None:
        paths = [type(word)(match) for word in words for match in _matches(str(word))]
        setattr(arguments, self.dest, [*getattr(arguments, self.dest), *paths])


class BaseAndRuns(argparse.Action):
    """The first run that a pattern matches is the base, and the others are compared with it."""

    def __call__(self, parser: Any, arguments: Any, word: Any, flag: str | None = None) -> None:
        arguments.base, *arguments.runs = map(Path, _matches(word))


def output_path(text: str) -> Path:
    return Path(text).expanduser()


def one_path(word: str) -> Path:
    first, *others = _matches(word)
    if others:
        raise argparse.ArgumentTypeError(f"{word} matches several paths: give one, such as {first}")
    return Path(first)


def _matches(word: str) -> list[str]:
    """The paths that a pattern matches, sorted. A path that exists, or any other word, stays."""
    pattern = os.path.expanduser(word)
    if os.path.lexists(pattern):
        return [pattern]
    literal_brackets = pattern.replace("[", "[[]")
    return sorted(glob.glob(literal_brackets) or glob.glob(pattern)) or [word]
