"""Only until cli.py calls `summaries.report` for the claims too."""

from cilref.reproduce.summaries import report

__all__ = ["report"]
