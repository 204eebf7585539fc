"""Data as people keep it: the tensors of clean files, or an error that names the cause."""

import hashlib
import pickle
import shutil
import tarfile
import threading
import unicodedata
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import SMALL, pictures, results, write_folders
from PIL import Image
from torchvision.datasets import CIFAR100

from cilref.config import InputError, Options
from cilref.data import augment, folders, streaming
from cilref.data.choosing import open_source
from cilref.runs import planning, setup

ORDER = [0, 2, 3, 1]  # of four classes, from seed 1993


def load(path, size=16, **options):
    options = Options(str(path), size=size, **options)
    return setup.data(planning.plan(options, open_source(options), Path()), torch.device("cpu"))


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
        (lambda: shutil.copytree("d/test/bee", "d/test/eel"), ["'eel'", "no training folder"]),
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


def test_npz_labels_keep_their_own_names():
    x, y = pictures(4, 5)
    shuffled = np.random.RandomState(0).permutation(20)
    np.savez("d.npz", x=x[shuffled], y=np.array([1, 2, 10, 50])[y][shuffled])
    data = load("d.npz")
    assert data.classes == ["1", "10", "50", "2"]
    assert np.allclose(
        data.train.pixels[data.train.labels == 1].float().mean((0, 1, 2)),
        x[y == 2].mean((0, 1, 2)),
        atol=2,
    )


@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: {"X": x / 255, "Y": y.astype(float)},
        lambda x, y: {"images": x.transpose(0, 3, 1, 2), "labels": y[:, None]},
        lambda x, y: {"data": x.astype(np.float32), "targets": np.eye(4)[y]},
        lambda x, y: {"arr_0": x.astype(np.int64), "arr_1": y.astype(str)},
        lambda x, y: {
            "train_images": np.concatenate([x, x[..., :1] * 0 + 255], 3),
            "train_labels": y.astype("S"),
        },
    ],
)
def test_npz_forms(form):
    x, y = pictures(4, 5)
    np.savez("clean.npz", x=x, y=y)
    np.savez_compressed("d.npz", **form(x, y))
    assert load("d.npz").fingerprint == load("clean.npz").fingerprint


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        (lambda x, y: {"x": x, "y": y.astype(object)}, "pickles are never loaded"),
        (lambda x, y: {"x": x / 128 - 1, "y": y}, "without normalising"),
        (lambda x, y: {"x": x * np.nan, "y": y}, "NaN"),
        (lambda x, y: {"x": x[1:], "y": y}, "19 images"),
        (lambda x, y: {"x": x.reshape(20, -1), "y": y}, r"shape \(20, 768\)"),
        (lambda x, y: {"x": x, "y": y + 0.5}, "whole numbers"),
        (lambda x, y: {"pics": x, "y": y}, "holds pics, y"),
        (lambda x, y: {"x_train": x, "y_train": y, "x_test": x}, "y_test"),
        (
            lambda x, y: {"x_train": x, "y_train": y, "x_test": x[5:], "y_test": y[5:]},
            "class 0 is in y_train but not in y_test",
        ),
    ],
)
def test_npz_faults(form, cause):
    np.savez("d.npz", **form(*pictures(4, 5)))
    with pytest.raises(InputError, match=cause):
        load("d.npz")


def test_class_lists_and_orders():
    write_folders(Path("d"))
    Path("list.txt").write_text("\ufefftrain/dog/1.JPEG 0\r\n\r\nbee \r\n", "utf-8")
    assert load("d", class_list="list.txt", class_order=("sorted",)).classes == ["bee", "dog"]
    assert load("d", class_order=("[3,", "0]")).classes == ["dog", "ant"]
    Path("list.txt").write_text("dog\neel\n")
    with pytest.raises(InputError, match="line 2: 'eel'"):
        load("d", class_list="list.txt")


@pytest.fixture
def archive(tmp_path, monkeypatch):
    """Point torchvision at a small archive in CIFAR-100's layout."""
    x, y = pictures(100, 2, size=32)
    part = {"data": x.transpose(0, 3, 1, 2).reshape(200, -1), "fine_labels": y.tolist()}
    files = {
        "train": part,
        "test": part,
        "meta": {"fine_label_names": [f"kind {i}" for i in range(100)]},
    }
    with tarfile.open(path := tmp_path / "served.tar.gz", "w:gz") as tar:
        for name, content in files.items():
            Path(name).write_bytes(pickle.dumps(content))
            tar.add(name, f"cifar-100-python/{name}")
    md5 = lambda file: hashlib.md5(Path(file).read_bytes()).hexdigest()  # noqa: E731
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(CIFAR100, "url", f"http://127.0.0.1:{server.server_port}/{path.name}")
    monkeypatch.setattr(CIFAR100, "tgz_md5", md5(path))
    monkeypatch.setattr(CIFAR100, "train_list", [["train", md5("train")]])
    monkeypatch.setattr(CIFAR100, "test_list", [["test", md5("test")]])
    monkeypatch.setattr(CIFAR100, "meta", CIFAR100.meta | {"md5": md5("meta")})
    yield path
    server.shutdown()
    server.server_close()


def test_cifar_downloads_through_torchvision(archive, cli):
    assert "--data shapes needs no download" in cli(
        "train", "--split", "2+2", *SMALL, "--out", "run"
    )
    assert results("run")["classes"] == ["kind 68", "kind 56", "kind 78", "kind 8"]
    archive.unlink()
    assert np.array_equal(
        load("cifar100", 32).train.pixels[:2], pictures(100, 2, size=32)[0][136:138]
    )


def test_without_cifar_only_a_default_demo_falls_back(archive, cli):
    archive.unlink()
    flags = "train", "--split", "2+2", *SMALL, "--per-class", 4, "--out", "run"
    assert "cifar-100-python.tar.gz" in cli(*flags, "--data", "cifar100", code=2)
    assert "cifar-100-python.tar.gz" in cli(*flags, "--scale", "small", code=2)
    assert "Running on shapes" in cli(*flags) and results("run")["data"] == "shapes"


def test_augmentation_is_a_padded_crop_a_flip_and_a_brightness_factor():
    image = torch.randint(1, 200, (32, 32, 3), dtype=torch.uint8)
    padded = torch.nn.functional.pad(image, (0, 0, 4, 4, 4, 4)).float()
    crops = [padded[y : y + 32, x : x + 32] for y in range(9) for x in range(9)]
    crops = torch.stack(crops + [crop.flip(1) for crop in crops]).flatten(1)
    found = augment.batch(image.expand(200, -1, -1, -1), "standard").flatten(1)
    match, which = (found / found.norm(dim=1, keepdim=True) @ (crops.T / crops.norm(dim=1))).max(1)
    factors = found.norm(dim=1) / crops[which].norm(dim=1)
    assert match.min() > 0.9999 and len(which.unique()) > 90
    assert 1 - 63 / 255 <= factors.min() < 0.8 and 1.2 < factors.max() <= 1 + 63 / 255


def test_streaming_is_the_same_for_any_number_of_workers(monkeypatch):
    data, found = load(write_folders(Path("d")), 72), []
    monkeypatch.setattr(streaming, "_FEW", 0)
    for workers in (0, 2):
        monkeypatch.setattr(streaming, "_WORKERS", workers)
        torch.manual_seed(3)
        found.append(torch.cat(list(data.train.load(torch.arange(20).split(6), "two views"))))
    assert found[0].shape == (40, 3, 72, 72) and torch.equal(*found)
    plain = torch.cat(list(data.train.load([torch.arange(20)], "none")))
    assert torch.allclose(plain.float().mean(0), data.average)
