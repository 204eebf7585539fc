"""Image files of every kind and depth."""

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


@pytest.mark.parametrize(
    ("name", "mode", "size"),
    [
        ("a.PNG", "L", 16),
        ("a.png", "P", 9),
        ("a.png", "RGBA", 40),
        ("a.png", "LA", 16),
        ("a.JPEG", "CMYK", 300),
        ("a.bmp", "RGB", 16),
        ("a.webp", "RGB", 33),
        ("a.tiff", "RGB", 16),
        ("a.png", "I;16", 16),
    ],
)
def test_every_kind_of_image_is_read(name, mode, size):
    Path(write_folders(Path("d")), "train/ant/000.png").unlink()
    grey = Image.new("RGB", (size, 2 * size), (102, 102, 102)).convert(mode.replace("I;16", "L"))
    (Image.new(mode, (size, size), 102 * 257) if mode == "I;16" else grey).save(
        f"d/train/ant/{name}"
    )
    assert (load("d").train.pixels[4].int() - 102).abs().max() <= 2


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
def test_a_photo_is_turned_upright(suffix):
    upright = Image.open(first := write_folders(Path("d")) / "train/ant/000.png").copy()
    first.unlink()
    exif = Image.Exif()
    exif[274] = 6
    upright.rotate(90).save(first.with_suffix(f".{suffix}"), exif=exif, lossless=True)
    assert np.array_equal(load("d").train.pixels[0], upright)


@pytest.mark.parametrize("tag", [282, 296, 34853], ids=["resolution", "unit", "GPS"])
def test_a_malformed_exif_tag_does_not_keep_a_photo_from_turning(tag):
    """The second tag holds text where a number belongs."""
    tags = struct.pack("<HHII", 274, 3, 1, 6) + struct.pack("<HHI4s", tag, 2, 4, b"abc")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    photo = Image.open(write_folders(Path("d")) / "train/ant/000.png")
    photo.save("d/train/ant/photo.jpg", exif=exif)
    stored = np.asarray(Image.open("d/train/ant/photo.jpg"))
    assert np.array_equal(load("d").train.pixels[5], np.rot90(stored, -1))


@pytest.mark.parametrize("exif", [b"not a TIFF", b"II*\0"])
def test_a_photo_whose_exif_is_all_damaged_is_read_as_stored(exif):
    photo = Image.open(file := write_folders(Path("d")) / "train/ant/000.png").copy()
    photo.save(file, exif=exif)
    assert np.array_equal(load("d").train.pixels[0], photo)


def test_a_16_bit_pgm_is_scaled_by_its_own_maximum():
    write_folders(Path("d"))
    for name, most in ("a", 65535), ("b", 4095):
        values = np.full(256, most * 0.6, ">u2").tobytes()
        Path(f"d/train/ant/{name}.pgm").write_bytes(f"P5 16 16 {most}\n".encode() + values)
    assert (load("d").train.pixels[5:7] == 153).all()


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
    ("bits", "suffix"), [(8, "png"), (10, "tif"), (12, "pgm"), (14, "png"), (16, "png")]
)
def test_any_depth_gives_the_8_bit_pictures(bits, suffix):
    write_grey("narrow", None), write_grey("wide", bits, suffix)
    for classes in ("ant", "bee"), ("cat", "dog"):
        narrow, wide = (load(root, class_order=classes) for root in ("narrow", "wide"))
        assert wide.fingerprint == narrow.fingerprint and "16-bit" not in str(narrow.notes)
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
