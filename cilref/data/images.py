"""From an image file of any kind to a square of 8-bit RGB pixels."""

import hashlib
import re
import struct
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from cilref.config import InputError

# The last five need a Pillow plug-in. They are listed so that they fail by name, and are not lost.
SUFFIXES = tuple(
    ".jpg .jpeg .jpe .jfif .png .bmp .webp .tif .tiff .gif .ppm .pgm .pbm .avif .jp2 "
    ".heic .heif .jxl .dcm".split()
)
_UNREADABLE = OSError, ValueError, SyntaxError, Image.DecompressionBombError
_WIDE_COLOUR = r";16[BLN]|'RGB', 65535\)"  # how the arguments of Pillow's decoder say "16 bits"


def open_image(path: str, size: int, bits: int) -> Image.Image:
    """An upright RGB image. A large JPEG is decoded at no more than it needs, twice `size`."""
    try:
        with Image.open(path) as stored:
            stored.draft(None, (2 * size, 2 * size))
            image = _as_rgb(stored, bits)
            orientation = 1
            with suppress(SyntaxError, struct.error):  # the EXIF block is damaged, not the pixels
                orientation = stored.getexif().get(ExifTags.Base.Orientation, 1)
    except _UNREADABLE as error:
        raise InputError(f"cannot read the image {path}: {error}") from error
    image.info = {}  # Pillow would write the other EXIF tags again, and fail on a malformed one
    image.getexif()[ExifTags.Base.Orientation] = orientation
    return ImageOps.exif_transpose(image)


def square(image: Image.Image, size: int) -> np.ndarray:
    """The central square, resized. -> uint8 [size, size, 3]."""
    return np.asarray(ImageOps.fit(image, (size, size), Image.Resampling.BILINEAR))


def squares(images: np.ndarray, size: int) -> np.ndarray:
    """uint8 [N, H, W] or [N, H, W, 3 or 4] -> [N, size, size, 3]."""
    if images.shape[1:] == (size, size, 3):
        return images
    return np.stack([square(_as_rgb(Image.fromarray(image)), size) for image in images])


def mark(pixels: np.ndarray) -> int:
    """A 63-bit number that only images with the same pixels share."""
    content = hashlib.sha256(str(pixels.shape).encode() + pixels.tobytes())
    return int.from_bytes(content.digest()[:8]) // 2


def is_image(path: str) -> bool:
    return path.lower().endswith(SUFFIXES)


def is_jpeg(path: str) -> bool:
    return path.lower().endswith((".jpg", ".jpeg", ".jpe", ".jfif"))


def checksum(paths: Sequence[str]) -> str:
    """Of the files' bytes. A path, a size and a time can all stay while the pixels change."""
    total = hashlib.sha256()
    try:
        for path in paths:
            total.update(hashlib.sha256(Path(path).read_bytes()).digest())
    except FileNotFoundError as error:
        raise InputError(f"the image {error.filename} is gone, or is a dangling link") from error
    return total.hexdigest()[:32]


def bits_used(paths: Sequence[str]) -> np.ndarray:
    """Many 16-bit images use only 10, 12 or 14 of their bits, and their files do not say so.

    -> [N, 2]: the bits that each image needs (0 for an 8-bit image), and whether it is in colour.
    """

    def holding(brightest: int) -> int:
        return next((bits for bits in (8, 10, 12, 14) if brightest < 2**bits), 16)

    found = np.zeros((len(paths), 2), np.uint8)
    for row, path in zip(found, paths, strict=True):
        if is_jpeg(path):  # always 8-bit, so it need not be opened
            continue
        with suppress(*_UNREADABLE), Image.open(path) as image:  # `open_image` reports faults
            if image.mode.startswith("I"):
                row[:] = holding(np.asarray(image).max()), False
            elif any(re.search(_WIDE_COLOUR, str(tile[3])) for tile in image.tile):
                top = int(np.asarray(image.convert("RGB")).max())  # Pillow may have rounded it up
                row[:] = holding(256 * top - 1), True
    return found


def _as_rgb(image: Image.Image, bits: int = 16) -> Image.Image:
    """A 16-bit image keeps the top 8 of the `bits` that it uses. Transparency becomes white."""
    if image.mode.startswith(("I", "F")):  # grey, as whole numbers or as floats
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() >= 2**16:
            raise ValueError("its values have no standard range: save it as a PNG of 8 or 16 bits")
        image = Image.fromarray((values >> (bits - 8)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
