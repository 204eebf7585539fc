"""16-bit images. Many use only 10, 12 or 14 of their bits, and their files don't say so."""

import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from PIL import Image

from cilref.config import InputError

UNREADABLE = OSError, ValueError, SyntaxError, Image.DecompressionBombError
_DEPTHS = 8, 10, 12, 14, 16
_WIDE_COLOUR = r";16[BLN]|'RGB', 65535\)"  # in the arguments of Pillow's decoder


def survey(paths: Sequence[str]) -> np.ndarray:
    """For each image, the bits that it needs (0: it is 8-bit), and whether it is in colour."""
    found = np.zeros((len(paths), 2), np.uint8)
    for row, path in zip(found, paths, strict=True):
        if path.lower().endswith((".jpg", ".jpeg")):  # spares opening a million of them
            continue
        # An image that cannot be read is reported if it is used.
        with suppress(*UNREADABLE), Image.open(path) as image:
            if image.mode.startswith("I;16"):
                row[:] = _holding(int(np.asarray(image).max())), False
            elif any(re.search(_WIDE_COLOUR, str(tile[3])) for tile in image.tile):
                top = int(np.asarray(image.convert("RGB")).max())  # Pillow may have rounded it up
                row[:] = _holding(256 * top - 1), True
    return found


def shared(paths: Sequence[str], surveyed: np.ndarray) -> int:
    """One depth for a whole data set, so that a dark image stays darker than a bright one."""
    bits, colour = int(surveyed[:, 0].max()), np.flatnonzero(surveyed[:, 1])
    if bits < 16 and len(colour):
        raise InputError(
            f"the 16-bit images use only {bits} bits, and of those with colour or transparency, "
            f"such as {paths[colour[0]]}, only the top 8 of 16 can be read: scale them to the "
            "full range, or save them with 8 bits"
        )
    return bits


def _holding(brightest: int) -> int:
    return next(bits for bits in _DEPTHS if brightest < 2**bits)
