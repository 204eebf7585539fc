"""Files for --class-list, as people write them."""

from pathlib import Path

import numpy as np
import pytest

from cilref.commands.options import Options
from cilref.config import InputError
from cilref.data.choosing import listed_classes, open_source

NAMES = ["bee", "c#", "dog", "hot dog", "n01440764", "train", "wolf", "wolf, grey"]


def chosen(text, names=NAMES):
    np.savez("d.npz", x=np.zeros((len(names), 4, 4)), y=names)
    Path("list.txt").write_text(text, "utf-8")
    options = Options("d.npz", class_list="list.txt")
    return set(listed_classes(options, open_source(options)))


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("# wolf\n//train\ndog  # not the wolf", ["dog"]),
        ("c#", ["c#"]),
        ("dog, hot dog;\ttrain", ["dog", "hot dog", "train"]),
        ("wolf hot dog", ["wolf", "hot dog"]),
        ("[\n\"wolf, grey\", 'dog',\n]", ["wolf, grey", "dog"]),
        ("2. hot dog\n3,wolf\ntrain 4", ["hot dog", "wolf", "train"]),
        ("n01440764 tench, Tinca tinca", ["n01440764"]),
        ("train/hot dog/my dog.JPEG 0", ["hot dog"]),
        ('"C:\\data\\train\\train\\1.png",4', ["train"]),
        ("12 hot dog/1.jpg", ["hot dog"]),
        ("train/dog/images/1.jpg", ["dog"]),
        ("images/1.jpg hot dog", ["hot dog"]),
        ("train/dog/\ntrain/hot dog 3", ["dog", "hot dog"]),
    ],
)
def test_a_line_gives_the_classes_that_are_meant(line, meant):
    assert chosen(f"bee\n{line}") == {"bee", *meant}


@pytest.mark.parametrize(
    "line",
    [
        "prairie dog",
        "dog, eel",
        "classes to train on",
        "; wolf",
        "% wolf",
        "-wolf",
        "train/eel/1.png 0",
        "dog/wolf/1.png",
        "train/wolf, train/dog",
        "wolf/1.png dog/1.png",
    ],
)
def test_an_unclear_line_is_refused(line):
    with pytest.raises(InputError, match="line 3"):
        chosen(f"bee\ndog\n{line}")


def test_classes_that_are_called_by_numbers():
    numbers = list(range(20))
    assert chosen("3, 17\n5", numbers) == {"3", "5", "17"}
    assert chosen("train/7/1.png 0\ntrain/9/2.png 1", numbers) == {"7", "9"}
    for unclear in ("0 17\n1 12", "3 25\n4"):
        with pytest.raises(InputError, match="line 1"):
            chosen(unclear, numbers)
