"""Batches as training gets them: mirrored or not, and on a device."""

from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import write_folders
from loading import load
from PIL import Image

from cilref.config import Config
from cilref.data.arrays import Arrays
from cilref.data.tensors import in_memory
from cilref.factors import moco
from cilref.training import Batches, Step

KINDS = ["standard", "two views", "moco"]


def batches(data, kind, flip=True, repeats=1):
    size = data.average.shape[1]
    config = Config("", (), (4,), "", "", 512, size=size, flip=flip)
    images = torch.arange(len(data.train.labels), device="cpu").repeat(repeats)
    step = Step(1, 0, 4, None, images, config, data)
    return Batches(step, images, moco.views(size, flip) if kind == "moco" else kind)


@pytest.mark.parametrize("size", [32, 72], ids=["in memory", "streamed"])
@pytest.mark.parametrize("kind", KINDS)
def test_no_flip_keeps_left_and_right(kind, size):
    ramp = np.tile(np.linspace(20, 110, size).astype(np.uint8), (size, 1))
    for file in write_folders(Path("d")).glob("train/*/*.png"):
        Image.fromarray(ramp).save(file)
    data = load("d", size)

    def share_brighter_on_the_left(flip):
        ((x, _),) = batches(data, kind, flip, repeats=8)
        left, right = x[..., size // 4 : -size // 4].chunk(2, dim=3)
        return (left - right).mean(dim=(1, 2, 3)).gt(0).float().mean()

    assert share_brighter_on_the_left(True) > 0.4
    # AutoAugment inverts some images, and cutout blackens a side of some.
    assert share_brighter_on_the_left(False) <= (0.3 if kind == "two views" else 0)


def test_a_run_on_own_data_says_that_it_flips(npz):
    assert "--no-flip" in load(npz).notes[-1]
    assert not load(npz, no_flip=True).notes
    assert not load("shapes", classes=2).notes


@pytest.mark.parametrize("kind", ["none", *KINDS])
def test_batches_are_contiguous_on_mps(kind, npz, simulated_mps):
    data = in_memory(Arrays(npz), "0123", 16, torch.device("mps"))
    ((x, _),) = batches(data, kind)
    assert x.is_contiguous() and data.baseline.is_contiguous()


@pytest.mark.parametrize("kind", ["none", *KINDS])
def test_the_host_never_waits_for_a_batch_whatever_the_default_device(kind, npz, simulated_cuda):
    with torch.device("cuda"):
        data = in_memory(Arrays(npz), "0123", 16, torch.device("cuda"))
        simulated_cuda.waits.clear()
        ((x, y),) = batches(data, kind, repeats=8)
    assert x.is_cuda and y.is_cuda
    assert simulated_cuda.waits == []
