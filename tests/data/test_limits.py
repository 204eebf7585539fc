"""Runs that use only some images of each class of a folder."""

from pathlib import Path

import pytest
import torch
from conftest import SMALL, results, write_folders
from loading import as_of_release_0_3, load

from cilref.samples import sample_by_class

LIMITS = {"per_class": 3, "test_per_class": 2}


def taken(samples, each):
    indices = torch.cat(sample_by_class(samples.labels, range(4), each))
    return next(samples.load([indices], "none")).float()


@pytest.mark.parametrize("size", [16, 72], ids=["in memory", "streamed"])
def test_the_same_images_are_taken_in_the_same_order_and_give_the_mean(size):
    whole, part = load(write_folders(Path("d"), each=7), size), load("d", size, **LIMITS)
    assert torch.equal(taken(part.train, 3), taken(whole.train, 3))
    assert torch.equal(taken(part.test, 2), taken(whole.test, 2))
    assert torch.allclose(part.average, taken(whole.train, 3).mean(dim=0))


@pytest.mark.parametrize("size", [16, 72], ids=["in memory", "streamed"])
def test_only_the_files_that_are_used_are_read(size):
    first, needed = load(write_folders(Path("d"), each=7), size, **LIMITS), 0
    for file in Path("d").glob("*/ant/*.png"):
        content = file.read_bytes()
        file.write_bytes(b"no image")
        try:
            assert load("d", size, **LIMITS).fingerprint == first.fingerprint
        except ValueError as error:
            assert file.name in str(error)
            needed += 1
        file.write_bytes(content)
    assert needed == 3 + 2


def test_without_a_limit_on_test_images_every_file_is_read():
    whole = load(write_folders(Path("d"), each=7))
    assert load("d", per_class=3).fingerprint == whole.fingerprint
    assert load("d", **LIMITS).fingerprint != whole.fingerprint


def test_a_run_that_began_on_the_whole_folder_goes_on_with_it(cli, no_plots):
    whole = load(write_folders(Path("d"), each=7)).fingerprint
    limits = "--per-class", 3, "--test-per-class", 2
    command = "train", "--data", "d", "--split", "2+2", *SMALL, *limits, "--out", "run"
    cli(*command)
    as_of_release_0_3("run", fingerprint=whole)
    Path("run/results.json").unlink()
    Path("run/step-2.pt").unlink()
    cli(*command)
    assert results("run")["finished"]
    assert whole in Path("run/config.json").read_text()
