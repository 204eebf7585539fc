"""Class folders as people keep them."""

import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import SMALL, pictures, write_folders
from loading import load
from PIL import Image

from cilref.config import InputError
from cilref.data import folders

ORDER = [0, 2, 3, 1]  # of four classes, from seed 1993


def test_folders_give_their_pixels_labels_and_mean():
    data, (x, y) = load(write_folders(Path("d"))), pictures(4, 5)
    assert data.classes == [("ant", "bee", "cat", "dog")[i] for i in ORDER]
    assert np.array_equal(data.train.pixels, np.concatenate([x[y == i] for i in ORDER]))
    assert data.train.labels.tolist() == y.tolist()
    mean, std = np.array([0.5071, 0.4867, 0.4408]), np.array([0.2675, 0.2565, 0.2761])
    assert np.allclose(data.baseline.permute(1, 2, 0), (x.mean(0) / 255 - mean) / std, atol=1e-5)


def test_a_folder_is_decoded_once_until_it_changes(monkeypatch):
    first, opened, real = load(write_folders(Path("d"))), [], folders.open_image
    monkeypatch.setattr(folders, "open_image", lambda *a: opened.append(a) or real(*a))
    assert load("d").fingerprint == first.fingerprint and not opened
    Image.new("RGB", (16, 16)).save("d/train/ant/000.png")
    assert load("d").fingerprint != first.fingerprint and len(opened) == 5


@pytest.mark.parametrize("parts", [("train", "val"), ("Train", "Test"), ("training", "validation")])
def test_other_names_for_the_parts(parts):
    assert (
        load(write_folders(Path("a"), parts=parts)).fingerprint
        == load(write_folders(Path("b"))).fingerprint
    )


@pytest.mark.parametrize("part", ["", "train"])
def test_class_folders_alone_get_a_stated_hold_out(part, cli):
    data = load(
        write_folders(
            Path("d"), ("bus", "test", "train", "van") if not part else "abcd", [part], 10
        )
    )
    assert (len(data.train.labels), len(data.test.labels)) == (32, 8)
    assert len(torch.cat([data.train.pixels, data.test.pixels]).unique(dim=0)) == 40
    assert "20% of each class is held out" in cli("train", "--data", "d", *SMALL)


def test_clutter_is_ignored():
    clean = load(write_folders(Path("clean")))
    for folder in (
        write_folders(Path("d")),
        Path("d/train"),
        Path("d/train/ant"),
        Path("d/test/bee"),
    ):
        for hidden in (".ipynb_checkpoints", "__MACOSX"):
            (folder / hidden).mkdir()
            Image.new("RGB", (4, 4)).save(folder / hidden / "a.png")
        for name in (".DS_Store", "._a.jpg", "Thumbs.db", "README.txt"):
            (folder / name).write_text("not an image")
    assert load("d").fingerprint == clean.fingerprint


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


def test_a_photo_is_turned_upright():
    upright = Image.open(write_folders(Path("d")) / "train/ant/000.png").copy()
    exif = Image.Exif()
    exif[274] = 6
    upright.rotate(90).save("d/train/ant/000.png", exif=exif)
    assert np.array_equal(load("d").train.pixels[0], upright)


def half_a_jpeg():
    Image.fromarray(pictures(1, 1, size=64)[0][0]).save(file := Path("d/test/cat/half.jpg"))
    file.write_bytes(file.read_bytes()[:1200])


def flat_test_folder():
    shutil.move("d/test/ant", "flat")
    shutil.rmtree("d/test")
    shutil.move("flat", "d/test")


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (half_a_jpeg, ["half.jpg"]),
        (flat_test_folder, [str(Path("d/test")), "'ant'", "flat"]),
        (lambda: shutil.rmtree("d/test/bee"), [str(Path("d/test")), "'bee'"]),
        (lambda: shutil.copytree("d/test/bee", "d/test/eel"), ["'eel'", "no training images"]),
        (lambda: Path("d/train/eel").mkdir(), [str(Path("d/train/eel")), "no images"]),
        (lambda: shutil.rmtree("d/train"), ["no train/"]),
        (lambda: Path("d/train/ant/phone.HEIC").write_bytes(b"x"), ["phone.HEIC"]),
    ],
)
@pytest.mark.parametrize("size", [16, 72])
def test_faults_are_named_before_training(damage, words, size, cli):
    write_folders(Path("d"))
    damage()
    printed = cli("train", "--data", "d", *SMALL, "--size", size, "--out", "run", code=2)
    assert all(word in printed for word in words) and not Path("run").exists()


def test_odd_names_stay_text(cli):
    names, root = ("=1+1", "[b]old", "crème brûlée", "$x_$ [b"), Path("=my [b] $d_$ é")
    write_folders(root, names, ["train"])
    write_folders(root, [unicodedata.normalize("NFD", name) for name in names], ["test"])
    printed = cli("train", "--data", root, *SMALL, "--out", "run [b]")
    assert all(name in printed for name in [*names, str(root), "run [b]"])
    assert "$x_$ [b: probe 1/2" in cli("explain", "run [b]")
    assert (
        next(Path("run [b]").glob("*.csv"))
        .read_text("utf-8")
        .splitlines()[1]
        .startswith("'=my [b]")
    )


@pytest.mark.parametrize(("images", "batch"), [(129, 128), (5, 128)])
def test_awkward_batch_sizes_train(images, batch, cli):
    x, y = pictures(2, 65, size=8)
    chosen = np.random.RandomState(0).permutation(130)[:images]
    np.savez("d.npz", x_train=x[chosen], y_train=y[chosen], x_test=x[::20], y_test=y[::20])
    flags = "--size", 8, "--backbone", "resnet18", "--batch-size", batch, "--penalty", 0, 0.3
    cli("train", "--data", "d.npz", *SMALL, *flags, "--probes", 0, "--out", "run")  # 1×1 maps
    assert torch.load("run/step-1.pt")["network.branches.0.stem.1.num_batches_tracked"] == 1


def test_class_lists_and_orders():
    write_folders(Path("d"))
    Path("list.txt").write_text("\ufefftrain/dog/1.JPEG 0\r\n\r\nbee \r\n", "utf-8")
    assert load("d", class_list="list.txt", class_order=("sorted",)).classes == ["bee", "dog"]
    assert load("d", class_order=("[3,", "0]")).classes == ["dog", "ant"]
    Path("list.txt").write_text("dog\neel\n")
    with pytest.raises(InputError, match="line 2: 'eel'"):
        load("d", class_list="list.txt")
