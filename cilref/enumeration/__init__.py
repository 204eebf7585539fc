"""All 2**n forward passes of one input, exactly. Start at `paths`."""

from cilref.enumeration.classifiers import extract_interactions

__all__ = ["extract_interactions"]
