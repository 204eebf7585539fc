"""No test image is trained on, whatever its name and format."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import SMALL, pictures, results, write_folders
from loading import as_of_release_0_3, load
from PIL import Image

from cilref.config import InputError
from cilref.data.sources import Source

SIZES = pytest.mark.parametrize("size", [16, 72], ids=["in memory", "streamed"])


def pixels(samples):
    (images,) = samples.load([torch.arange(len(samples.labels))], "none")
    return [image.numpy().tobytes() for image in images]


def copy_as_bmp(file, folder):
    Image.open(file).convert("RGBA").save(Path(folder, f"copy of {Path(file).stem}.bmp"))


@SIZES
@pytest.mark.parametrize("name", ["ant", "bee"])
def test_a_given_split_with_copies_is_refused(name, size):
    copy_as_bmp(write_folders(Path("d")) / "train/ant/002.png", f"d/test/{name}")
    with pytest.raises(InputError, match=r"copy of 002.bmp .* train.ant.002.png.* 1 of the 21"):
        load("d", size)


@SIZES
def test_a_large_jpeg_is_found_again_as_another_format(size):
    write_folders(Path("d"))
    Image.fromarray(pictures(1, 1, size=320)[0][0]).save("d/train/ant/photo.jpg")
    copy_as_bmp("d/train/ant/photo.jpg", "d/test/ant")
    with pytest.raises(InputError, match=r"same pixels as train.ant.photo.jpg"):
        load("d", size)


def test_lists_that_name_copies_are_refused():
    write_folders(Path("d"), parts=["a"])
    shutil.copytree("d/a", "d/b")
    for part, folder in {"train": "a", "test": "b"}.items():
        files = [file.relative_to("d") for file in Path("d", folder).rglob("*.png")]
        Path(f"d/{part}.txt").write_text("\n".join(map(str, files)))
    with pytest.raises(InputError, match="20 of the 20 test images"):
        load("d")


def test_one_copy_in_a_hundred_is_counted_and_two_are_refused():
    (x, y), (x_test, y_test) = pictures(2, 5), pictures(2, 50, seed=1)
    x_test[7] = x[3]
    np.savez("d.npz", x_train=x, y_train=y, x_test=x_test / 255, y_test=y_test)
    note = load("d.npz").notes[0]
    assert "1 of the 100 test images" in note
    assert "x_test[7] has the same pixels as x_train[3]" in note
    x_test[60] = x[3]
    np.savez("d.npz", x_train=x, y_train=y, x_test=x_test, y_test=y_test)
    with pytest.raises(InputError, match="2 of the 100 test images"):
        load("d.npz")


@SIZES
def test_a_hold_out_keeps_copies_in_one_part(size):
    for file in list(write_folders(Path("d"), parts=[""], each=10).rglob("*.png")):
        copy_as_bmp(file, file.parent)
    data = load("d", size)
    assert (len(data.train.labels), len(data.test.labels)) == (64, 16)
    assert set(pixels(data.train)).isdisjoint(pixels(data.test))


def test_a_hold_out_of_arrays_keeps_copies_in_one_part_even_under_other_labels():
    x, y = pictures(3, 20)
    np.savez("d.npz", x=np.concatenate([x, x, x[:20]]), y=np.concatenate([y, y, y[:20] + 1]))
    data = load("d.npz")
    assert data.test.labels.unique().tolist() == [0, 1, 2]
    assert set(pixels(data.train)).isdisjoint(pixels(data.test))


def test_a_class_of_one_image_and_its_copy_is_refused():
    x, y = pictures(2, 1)
    np.savez("d.npz", x=np.concatenate([x, x]), y=np.concatenate([y, y]))
    with pytest.raises(InputError, match="one image, copies aside"):
        load("d.npz")


@pytest.mark.parametrize("given", [True, False], ids=["given split", "hold-out"])
def test_only_a_run_that_began_with_copies_goes_on_with_them(given, cli, no_plots, monkeypatch):
    x, y = pictures(4, 5)
    arrays = {"x": np.concatenate([x, x]), "y": np.concatenate([y, y])}
    np.savez("d.npz", **arrays, **({"x_test": x, "y_test": y} if given else {}))
    command = "train", "--data", "d.npz", "--split", "2+2", *SMALL, "--out"
    with monkeypatch.context() as release:
        release.setattr(Source, "minds_copies", False)
        cli(*command, "run")
    as_of_release_0_3("run")
    before = results("run")
    Path("run/results.json").unlink()
    Path("run/step-2.pt").unlink()
    cli(*command, "run")
    assert results("run")["pairs"] == before["pairs"]
    cli(*command, "new", code=2 if given else 0)
    assert given or results("new")["pairs"] != before["pairs"]
