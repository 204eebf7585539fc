"""Moved to `augment`."""

from cilref.data.augment import (
    blur,
    brightness,
    contrast,
    grey,
    hue,
    mirror,
    saturation,
    solarise,
    zoom,
)

__all__ = [
    "blur",
    "brightness",
    "contrast",
    "grey",
    "hue",
    "mirror",
    "saturation",
    "solarise",
    "zoom",
]
