"""Moved to `tensors`."""

from cilref.data.tensors import streamed

__all__ = ["streamed"]
