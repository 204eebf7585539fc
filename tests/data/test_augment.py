"""Augmentation, in memory and streamed."""

from pathlib import Path

import torch
from conftest import write_folders
from loading import load

from cilref.data import augment, streaming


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
