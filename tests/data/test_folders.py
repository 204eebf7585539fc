"""Class folders as people keep them."""

import os
import shutil
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import SMALL, pictures, snapshot, write_folders
from loading import load
from PIL import Image

from cilref.commands.options import Options
from cilref.config import InputError
from cilref.data import images
from cilref.data.caching import cache
from cilref.data.choosing import open_source

ORDER = [0, 2, 3, 1]  # of four classes, from seed 1993


def test_folders_give_their_pixels_labels_and_mean():
    data, (x, y) = load(write_folders(Path("d"))), pictures(4, 5)
    assert data.classes == [("ant", "bee", "cat", "dog")[i] for i in ORDER]
    assert np.array_equal(data.train.pixels, np.concatenate([x[y == i] for i in ORDER]))
    assert data.train.labels.tolist() == y.tolist()
    mean, std = np.array([0.5071, 0.4867, 0.4408]), np.array([0.2675, 0.2565, 0.2761])
    assert np.allclose(data.baseline.permute(1, 2, 0), (x.mean(0) / 255 - mean) / std, atol=1e-5)


def test_a_folder_is_decoded_once_until_it_changes(monkeypatch):
    first, opened, real = load(write_folders(Path("d"))), [], images.open_image
    monkeypatch.setattr(images, "open_image", lambda *a: opened.append(a) or real(*a))
    assert load("d").fingerprint == first.fingerprint and not opened
    Image.new("RGB", (16, 16)).save("d/train/ant/000.png")
    assert load("d").fingerprint != first.fingerprint and len(opened) == 5


@pytest.mark.parametrize("size", [16, 72], ids=["in memory", "streamed"])
def test_changes_that_keep_names_sizes_and_times_are_seen(size, monkeypatch):
    def write(**shades):
        for folder in write_folders(Path("d")).glob("train/*"):
            Image.new("L", (16, 16), shades.get(folder.name, 0)).save(folder / "new.bmp")
            os.utime(folder / "new.bmp", (0, 0))
        return load("d", size)

    first, swapped, brighter = write(ant=10, bee=20), write(ant=20, bee=10), write(ant=200)
    assert len({first.fingerprint, swapped.fingerprint, brighter.fingerprint}) == 3
    monkeypatch.setenv("CILREF_CACHE", "empty")
    assert torch.equal(brighter.average, load("d", size).average)


@pytest.mark.parametrize("size", [16, 72])
@pytest.mark.parametrize("damage", [lambda b: b[:-90] + b"x" * 20 + b[-70:], lambda b: b[:40]])
def test_a_damaged_cache_file_is_made_again(damage, size):
    first = load(write_folders(Path("d")), size)
    sound = snapshot(cache())
    for file, content in sound.items():
        file.write_bytes(damage(content))
    assert torch.equal(load("d", size).average, first.average)
    assert sound and snapshot(cache()) == sound


@pytest.mark.parametrize("parts", [("train", "val"), ("Train", "Test"), ("training", "validation")])
def test_other_names_for_the_parts(parts):
    assert (
        load(write_folders(Path("a"), parts=parts)).fingerprint
        == load(write_folders(Path("b"))).fingerprint
    )


@pytest.mark.parametrize("part", ["", "train"])
def test_class_folders_alone_get_a_stated_hold_out(part):
    names = "abcd" if part else ("bus", "test", "train", "van")
    data = load(write_folders(Path("d"), names, [part], 10))
    assert (len(data.train.labels), len(data.test.labels)) == (32, 8)
    assert len(torch.cat([data.train.pixels, data.test.pixels]).unique(dim=0)) == 40
    assert "20% of each class is held out" in data.notes[0]
    assert not open_source(Options("d")).has_test_images
    assert open_source(Options(str(write_folders(Path("whole"))))).has_test_images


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


def write_test_part(root, names):
    shutil.move(write_folders(Path("other"), names) / "test", root)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_names_in_latin_1_are_read(cli):
    root, names = Path(os.fsdecode(b"donn\xe9es")), ["caf\xe9", "cr\xe8me", "th\xe9"]
    write_folders(root, [os.fsdecode(name.encode("latin-1")) for name in names], ["train"])
    write_test_part(root, names)
    printed = cli("train", "--data", root, *SMALL, "--out", "run")
    assert all(name in printed for name in ["données", *names])
    write_folders(root, names, ["train"])
    assert "two folders called" in cli("train", "--data", root, code=2)


def test_odd_names_stay_text(cli, no_plots):
    names, root = ("=1+1", "[b]old", "crème brûlée", "$x_$ [b"), Path("=my [b] $d_$ é")
    write_folders(root, names, ["train"])
    write_test_part(root, [unicodedata.normalize("NFD", name) for name in names])
    printed = cli("train", "--data", root, *SMALL, "--out", "run [b]")
    assert all(name in printed for name in [*names, str(root), "run [b]"])
    assert "$x_$ [b: image 1 of 2" in cli("explain", "run [b]")
    assert (
        next(Path("run [b]").glob("*.csv"))
        .read_text("utf-8")
        .splitlines()[1]
        .startswith("'=my [b]")
    )


@pytest.mark.parametrize(("images", "batch"), [(9, 8), (5, 128)])
def test_awkward_batch_sizes_train(images, batch, cli):
    x, y = pictures(2, 65, size=8)
    chosen = np.random.RandomState(0).permutation(130)[:images]
    np.savez("d.npz", x_train=x[chosen], y_train=y[chosen], x_test=255 - x[::20], y_test=y[::20])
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


def test_an_order_that_could_be_names_or_ids_must_say_which():
    write_folders(Path("d"), [*map(str, range(12))], each=1)  # the folder "10" has the id 2
    with pytest.raises(InputError, match=r"ambiguous: 2 .* '10'.*`names:` or `ids:`"):
        load("d", class_order=("1", "2", "3"))
    assert load("d", class_order=("names:", "1", "2", "3")).classes == ["1", "2", "3"]
    assert load("d", class_order=("ids:[1, 2, 3]",)).classes == ["1", "10", "11"]
    assert load("d", class_order=("1", "0")).classes == ["1", "0"]
    with pytest.raises(InputError, match="'12' is no class"):
        load("d", class_order=("ids:", "1", "12"))
