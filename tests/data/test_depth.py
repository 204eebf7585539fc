"""16-bit images that use fewer bits."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import write_folders
from loading import load
from PIL import Image

from cilref.config import InputError


def write_grey(root, bits, suffix="png"):
    """The same pictures at any depth, with noise in the low bits. Only `dog` is bright."""
    for file in sorted(write_folders(Path(root)).glob("*/*/*")):
        top = np.asarray(Image.open(file))[..., 0] // 8 + 220 * (file.parent.name == "dog")
        file.unlink()
        if bits:
            noise = np.random.RandomState(bits).randint(2 ** (bits - 8), size=top.shape)
            top = (top.astype(int) * 2 ** (bits - 8) + noise).astype(np.uint16)
        Image.fromarray(top).save(file.with_suffix(f".{suffix}"))
    return root


def write_colour(file, value):
    """48 bits a pixel, which Pillow cannot write."""

    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    row = np.full(16 * 3, value, ">u2").tobytes()
    if file.endswith("ppm"):
        return Path(file).write_bytes(b"P6 16 16 65535\n" + row * 16)
    head = chunk(b"IHDR", struct.pack(">IIBBBBB", 16, 16, 16, 2, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress((b"\0" + row) * 16))
    Path(file).write_bytes(b"\x89PNG\r\n\x1a\n" + head + pixels + chunk(b"IEND", b""))


@pytest.mark.parametrize(
    ("bits", "suffix"), [(8, "png"), (10, "tif"), (12, "png"), (14, "png"), (16, "png")]
)
def test_any_depth_gives_the_8_bit_pictures(bits, suffix):
    write_grey("narrow", None), write_grey("wide", bits, suffix)
    for classes in ("ant", "bee"), ("cat", "dog"):
        narrow, wide = (load(root, class_order=classes) for root in ("narrow", "wide"))
        assert wide.fingerprint == narrow.fingerprint and not narrow.notes
        assert f"{2**bits - 1} is white" in wide.notes[0]


def test_streamed_images_are_scaled_alike():
    narrow, wide = load(write_grey("narrow", None), 72), load(write_grey("wide", 12), 72)
    assert torch.equal(narrow.average, wide.average)
    assert torch.equal(*(next(d.test.load([torch.arange(20)], "none")) for d in (narrow, wide)))


@pytest.mark.parametrize("size", [16, 72])
def test_a_brighter_image_elsewhere_outdates_what_is_cached(size):
    before = load(write_grey("d", 12), size, class_order=("ant", "bee"))
    Image.new("I;16", (16, 16), 4096).save("d/test/dog/brighter.png")
    after = load("d", size, class_order=("ant", "bee"))
    assert after.fingerprint != before.fingerprint
    assert torch.allclose(after.average, before.average / 4, atol=1.5)


def test_8_bit_images_beside_them_are_not_scaled():
    before = load(write_folders(Path("d")))
    Image.new("I;16", (16, 16), 2048).save("d/train/ant/000.png")
    after = load("d").train.pixels
    assert (after[0] == 128).all() and torch.equal(after[1:], before.train.pixels[1:])


@pytest.mark.parametrize("name", ["a.png", "a.ppm"])
def test_16_bit_colour_is_read_at_full_range_or_refused(name):
    write_folders(Path("d"))
    write_colour(f"d/train/ant/{name}", 4095)
    with pytest.raises(InputError, match=f"only 12 bits.*{name}"):
        load("d")
    write_colour("d/test/dog/bright.png", 65535)
    assert (load("d").train.pixels[5].int() - 16).abs().max() <= 1
