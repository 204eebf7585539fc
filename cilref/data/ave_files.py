"""Moved to `arrays`."""

from cilref.data.arrays import AVE_FILES as FILES
from cilref.data.arrays import Ave

__all__ = ["FILES", "Ave"]
