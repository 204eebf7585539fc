"""Data sets as they ship, and what is left out of them."""

import shutil
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from conftest import SMALL, write_folders
from loading import load
from PIL import Image

from cilref.config import InputError

SPLIT, NAMES, LABELS = "d/train_test_split.txt", "d/images.txt", "d/val/val_annotations.txt"


def write_lines(file, lines, seed):
    Path(file).write_text("".join(f"{x}\n" for x in np.random.RandomState(seed).permutation(lines)))


def tiny_imagenet():
    """The images of `write_folders`, in Tiny-ImageNet's layout."""
    lines = []
    for file in sorted(write_folders(Path("plain")).glob("*/*/*")):
        _, part, name, _ = file.parts
        copy = Path(f"d/train/{name}/images/{name}_{file.stem}.JPEG")
        if part == "test":
            copy = Path(f"d/val/images/val_{file.stem}.JPEG")
            lines.append(f"{copy.name}\t{name}\t0\t3\t14\t12")
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy)
    shutil.copytree("d/val/images", "d/test/images")
    Path("d/train/ant/ant_boxes.txt").write_text("ant_000.JPEG\t0\t1\t9\t9\n")
    write_lines(LABELS, lines, 0)


def cub():
    """The same, in CUB-200-2011's."""
    names, split = [], []
    for number, file in enumerate(sorted(write_folders(Path("plain")).glob("*/*/*")), 1):
        _, part, name, _ = file.parts
        Path("d/images", name).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, Path("d/images", copy := f"{name}/{file.stem}_{number}.jpg"))
        names.append(f"{number} {copy}")
        split.append(f"{number} {int(part == 'train')}")
    Path("d/parts").mkdir()
    write_lines(NAMES, names, 0)
    write_lines(SPLIT, split, 1)


def facil():
    """The same, with train.txt and test.txt."""
    lines = {"train": [], "test": []}
    for file in sorted(write_folders(Path("plain")).glob("*/*/*")):
        _, part, name, _ = file.parts
        Path("d", name).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, Path("d", copy := f"{name}/{file.stem} {len(part)}.png"))
        lines[part].append(f"{copy} {['ant', 'bee', 'cat', 'dog'].index(name) * 5}")
    for part in lines:
        write_lines(f"d/{part}.txt", lines[part], 0)


@pytest.mark.parametrize("layout", [tiny_imagenet, cub, facil])
def test_a_layout_gives_its_own_split(layout):
    layout()
    plain = load("plain")
    assert (load("d").fingerprint, load("d").classes) == (plain.fingerprint, plain.classes)
    assert np.array_equal(load("d", 72).average, load("plain", 72).average)
    for file in Path("d").rglob("*.txt"):  # as an editor on Windows saves them
        file.write_bytes(("\ufeff" + file.read_text().replace("\n", " \r\n") + "\r\n").encode())
    assert load("d").fingerprint == plain.fingerprint


@pytest.mark.parametrize(
    "spelling",
    [
        lambda path, label: f"{Path('d', path).absolute()}\t{label}",
        lambda path, label: ".\\" + path.replace("/", "\\") + f"  {label}",
        lambda path, label: f"../d/{path} {label}",
        lambda path, label: path,
    ],
)
def test_other_spellings_of_a_list(spelling):
    facil()
    for file in Path("d").glob("*.txt"):
        lines = [line.rsplit(maxsplit=1) for line in file.read_text().splitlines()]
        write_lines(file, [spelling(*line) for line in lines], 0)
    data = load("d")
    assert data.fingerprint == load("plain").fingerprint and "Left out" not in str(data.notes)


def test_the_labels_of_a_list_give_the_classes_and_their_ids():
    facil()

    def relabel(old, new):
        for file in Path("d").glob("*.txt"):
            file.write_text(file.read_text().replace(f" {old}\n", f" {new}\n"))
        return load("d", class_order=("sorted",)).classes

    assert relabel(0, 99) == ["bee", "cat", "dog", "ant"]
    assert relabel(15, 5) == ["5", "10", "99"]  # two folders make one class, so labels name them


@pytest.mark.parametrize(
    "folders",
    [
        "{ant,bee}/{train,test}",
        "{ant,bee}/{,Test}",
        "{ant/ant_train,ant/ant_test,bee}",
        "{seg_train,seg_test}/{ant,bee}",
        "{seg_train/ant,seg_train/bee,seg_test}",
        "{first/first,second/second}/{ant,bee}",
        "{day1,day2,day3}/{ant,bee}",
        "{train,test}/{day1,day2}/{ant,bee}",
        "{train/train,test/test}/{ant,bee}",
    ],
)
def test_folders_that_are_not_classes_are_refused(folders):
    for parts in product(*(level.split(",") for level in folders.strip("{}").split("}/{"))):
        write_folders(Path("d"), ["/".join(parts)], [""], each=2)
    with pytest.raises(InputError, match=r"would be (a class|classes).*DIR/train/<class>/"):
        load("d")


def test_folders_of_a_class_with_names_of_their_own_count_as_that_class():
    write_folders(Path("d"), ["ant/red", "ant/black", "bee/black", "bee/wild"], [""])
    assert load("d").train.labels.bincount().tolist() == [8, 8]


def test_one_list_alone_is_refused():
    facil()
    Path("d/train.txt").unlink()
    with pytest.raises(InputError, match=r"test\.txt is only one of the two"):
        load("d")


@pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege")
@pytest.mark.parametrize(
    ("link", "target", "cause"),
    [
        ("train/ant/up", "../..", "leads back up"),
        ("train/all", "..", "leads back up"),
        ("test/ant/again", ".", "leads back up"),
        ("train/ant/more", "../../test/bee", "same file"),
        ("test/dog/copy.png", "../../train/ant/000.png", "same file"),
    ],
)
def test_no_link_puts_an_image_in_both_parts(link, target, cause):
    (write_folders(Path("d")) / link).symlink_to(target)
    with pytest.raises(InputError, match=cause) as error:
        load("d")
    assert link in str(error.value)


@pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege")
def test_links_to_classes_kept_elsewhere_are_followed():
    for folder in write_folders(Path("plain")).glob("*/*"):
        Path("d", folder.parent.name).mkdir(parents=True, exist_ok=True)
        Path("d", *folder.parts[1:]).symlink_to(folder.absolute())
    assert load("d").fingerprint == load("plain").fingerprint


@pytest.mark.parametrize("emptied", [shutil.rmtree, lambda _: None])
def test_tiny_imagenet_that_a_script_has_sorted(emptied):
    tiny_imagenet()
    for name, label, *_ in map(str.split, Path(LABELS).read_text().splitlines()):
        Path("d/val", label).mkdir(exist_ok=True)
        Path("d/val/images", name).rename(Path("d/val", label, name))
    emptied("d/val/images")
    assert load("d").fingerprint == load("plain").fingerprint


@pytest.mark.parametrize(
    ("layout", "file", "old", "new", "message"),
    [
        (tiny_imagenet, LABELS, "val_003", "val_903", r"line \d+: the image 'val_903.JPEG'"),
        (tiny_imagenet, LABELS, "val_003", "val_004", r"line \d+: 'val_004.JPEG' is listed twice"),
        (tiny_imagenet, LABELS, "003.JPEG\tant", "003.JPEG\teel", "'eel', which has no training"),
        (tiny_imagenet, LABELS, "\t", ",", "line 1: .* needs two columns"),
        (cub, SPLIT, "17 0", "17 2", r"line \d+: '2' is neither"),
        (cub, SPLIT, "17 0", "", r"images.txt, line \d+: the id '17' must be in both"),
        (cub, SPLIT, "17 0", "17 0\n99 1", r"split.txt, line \d+: the id '99' must be in both"),
        (cub, SPLIT, " 0", " 1", "no test images of the class 'ant'$"),
        (cub, NAMES, "001_2.", "000_1.", "'ant/000_1.jpg' is listed twice"),
        (
            facil,
            "d/test.txt",
            "003 4",
            "003 5",
            r"test.txt, line \d+: .*003 5.png' is listed twice",
        ),
        (facil, "d/test.txt", "003 4", "903 4", r"test.txt, line \d+: .*903 4.png' is missing"),
        (facil, "d/test.txt", " ", ",", "line 1: .* is not an image's path, a space and a label"),
    ],
)
def test_faults_in_the_annotations_are_named(layout, file, old, new, message):
    layout()
    Path(file).write_text(Path(file).read_text().replace(old, new))
    with pytest.raises(InputError, match=f"(?m){message}"):
        load("d")


@pytest.mark.parametrize(("layout", "image"), [(tiny_imagenet, "val/images"), (cub, "images/ant")])
def test_an_image_that_is_not_listed_is_named(layout, image):
    layout()
    Image.new("RGB", (16, 16)).save(f"d/{image}/new.png")
    assert f"{image}/new.png" in " ".join(load("d").notes)
    assert load("d").fingerprint == load("plain").fingerprint


def test_what_is_left_out_is_named(cli):
    clean = load(write_folders(Path("d")))
    assert "Left out" not in str(clean.notes)
    write_folders(Path("d"), parts=["eval", "val"])
    for image in (loose := ["cover.png", "train/a.png", "test/b.png"]):
        Image.new("RGB", (4, 4)).save(f"d/{image}")
    printed = cli("train", "--data", "d", *SMALL)
    assert all(name in printed for name in ["beside train/: eval/, val/", *loose])
    assert load("d").fingerprint == clean.fingerprint


def test_other_arrays_are_named(npz):
    np.savez("d.npz", **np.load(npz), x_eval=[1], y_eval=[1])
    assert load("d.npz", no_flip=True).notes == ("Left out, as other arrays: x_eval, y_eval.",)


@pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege")
@pytest.mark.parametrize("size", [16, 72])
def test_dangling_links_are_named(size):
    clean = load(write_folders(Path("d")), size)
    for link in (links := ["val", "train/eel", "train/ant/more"]):
        Path("d", link).symlink_to("nowhere")
    Path("d/train/loop").symlink_to("loop")
    data = load("d", size)
    assert data.fingerprint == clean.fingerprint
    assert all(link in " ".join(data.notes) for link in [*links, "train/loop"])
    Path("d/test/bee/gone.png").symlink_to("nowhere")
    with pytest.raises(InputError, match=r"gone\.png .* dangling link"):
        load("d", size)
    shutil.copytree("d/test/ant", "d/test/eel")
    with pytest.raises(InputError, match=r"(?s)'eel'.*dangling links: train/eel"):
        load("d")


@pytest.mark.parametrize("images", ["", "images"])
def test_a_split_listed_in_a_folder_of_its_own_is_refused_with_the_lists_that_we_read(images):
    write_folders(Path("d"), parts=[images])
    Path("d/meta").mkdir()
    for name in ("train.txt", "test.txt"):
        Path("d/meta", name).write_text("ant/000\n")
    with pytest.raises(
        InputError, match=r"meta has no images.* test.txt, train.txt.*DIR/train.txt"
    ):
        load("d")
