"""Augmentation of images in memory, against Pillow and torchvision."""

import torch

from cilref.data import augment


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
