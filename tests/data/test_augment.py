"""Augmentation on tensors, against torchvision on Pillow's images and on tensors."""

import math
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch.testing import assert_close
from torchvision import transforms as T
from torchvision.transforms import functional as TF

from cilref import augment
from cilref.data import autoaugment
from cilref.data.tensors import Resident
from cilref.factors import distortions, moco

GREY = (128, 128, 128)


def pictures(count, side=32):
    """Smooth colours with some grain, each over its own range. -> float [count, side, side, 3]."""
    smooth = F.interpolate(torch.rand(count, 3, 4, 4), side, mode="bilinear").permute(0, 2, 3, 1)
    spread = 100 + 155 * torch.rand(count, 1, 1, 1)
    return ((0.8 * smooth + 0.2 * torch.rand(smooth.shape)) * spread).floor().contiguous()


def through_pillow(change, image):
    return torch.from_numpy(np.array(change(Image.fromarray(image.byte().numpy())))).float()


def augmented(images, augmentation):
    return Resident(images, None).augmented(images, augmentation, flip=True)


def affine(image, coefficients, resample=Image.NEAREST):
    return image.transform(image.size, Image.AFFINE, coefficients, resample, fillcolor=GREY)


def test_augmentation_is_a_padded_crop_a_flip_and_a_brightness_factor():
    image = torch.randint(1, 200, (32, 32, 3), dtype=torch.uint8)
    padded = torch.nn.functional.pad(image, (0, 0, 4, 4, 4, 4)).float()
    crops = [padded[y : y + 32, x : x + 32] for y in range(9) for x in range(9)]
    crops = torch.stack(crops + [crop.flip(1) for crop in crops]).flatten(1)
    found = augmented(image.expand(200, -1, -1, -1), "standard").flatten(1)
    match, which = (found / found.norm(dim=1, keepdim=True) @ (crops.T / crops.norm(dim=1))).max(1)
    factors = found.norm(dim=1) / crops[which].norm(dim=1)
    assert match.min() > 0.9999 and len(which.unique()) > 90
    assert 1 - 63 / 255 <= factors.min() < 0.8 and 1.2 < factors.max() <= 1 + 63 / 255


PILLOW = {  # of a picture and a signed level; torchvision's own shear and shifts are not PyCIL's
    "AutoContrast": lambda image, v: TF.autocontrast(image),
    "Brightness": lambda image, v: TF.adjust_brightness(image, 1 + v / 10),
    "Color": lambda image, v: TF.adjust_saturation(image, 1 + v / 10),
    "Contrast": lambda image, v: TF.adjust_contrast(image, 1 + v / 10),
    "Equalize": lambda image, v: TF.equalize(image),
    "Invert": lambda image, v: TF.invert(image),
    "Posterize": lambda image, v: TF.posterize(image, [8, 8, 7, 7, 6, 6, 5, 5, 4, 4][abs(v)]),
    "Rotate": lambda image, v: TF.rotate(image, v * 30 / 9, fill=GREY),
    "Sharpness": lambda image, v: TF.adjust_sharpness(image, 1 + v / 10),
    "ShearY": lambda image, v: affine(image, (1, 0, 0, v / 30, 1, 0), Image.BICUBIC),
    "Solarize": lambda image, v: TF.solarize(image, np.linspace(256, 0, 10)[abs(v)]),
    "TranslateX": lambda image, v: affine(image, (1, 0, v / 9 * 150 / 331 * image.width, 0, 1, 0)),
    "TranslateY": lambda image, v: affine(image, (1, 0, 0, 0, 1, v / 9 * 150 / 331 * image.width)),
}


@pytest.mark.parametrize("name", PILLOW)
def test_each_operation_of_the_policy_is_pillows_at_every_level(name):
    levels, images = torch.arange(-9, 10), pictures(19)
    images[0, ..., 0], images[1] = 77, images[1] // 100 * 100  # a flat channel, and few levels
    pairs = zip(images, levels.tolist(), strict=True)
    expected = torch.stack([through_pillow(partial(PILLOW[name], v=v), x) for x, v in pairs])
    each = zip(images.byte().permute(0, 3, 1, 2).split(1), levels.tolist(), strict=True)
    images = torch.cat([autoaugment.policy_operation(x, name, v) for x, v in each]).permute(
        0, 2, 3, 1
    )
    rounds = name in ("AutoContrast", "Brightness", "Color", "Contrast", "Sharpness", "ShearY")
    other_cubic = 10 * (name == "ShearY")  # torch's bicubic kernel is sharper than Pillow's
    wrong = (images - expected).abs() > (1.5 if rounds else 0) + other_cubic
    on_an_edge = name in ("Rotate", "ShearY")  # a point between two pixels may go either way
    assert wrong.float().mean() <= (0.002 if on_an_edge else 0)


TENSORS = {  # ours, the peer on [3, H, W] in 0..1, and each image's amounts
    "grey": (distortions.grey, lambda x: TF.rgb_to_grayscale(x, 3), [[]] * 3),
    "mirror": (distortions.mirror, TF.hflip, [[]] * 3),
    "hue": (distortions.hue, TF.adjust_hue, [[-0.1], [0.03], [0.45]]),
    "blur": (
        partial(distortions.blur, radius=2),
        lambda x, sigma: TF.gaussian_blur(x, 5, sigma),
        [[0.014], [0.6], [2.0]],
    ),
    "zoom": (
        distortions.zoom,
        lambda x, *box: TF.resized_crop(x, *box, [32, 32]),
        [[0, 0, 32, 32], [3, 11, 17, 21], [18, 0, 14, 15]],
    ),
}


@pytest.mark.parametrize("name", TENSORS)
def test_mocos_other_operations_are_torchvisions(name):
    (ours, peer, amounts), images = TENSORS[name], pictures(3)
    images[:, 0, 0], images[:, 1, 0, :2] = 90, 200  # a grey pixel, and two channels that tie
    pairs = zip(images.permute(0, 3, 1, 2) / 255, amounts, strict=True)
    expected = 255 * torch.stack([peer(x, *own) for x, own in pairs]).permute(0, 2, 3, 1)
    distortions.change(images, torch.ones(3, dtype=torch.bool), ours, *torch.tensor(amounts).T)
    assert_close(images, expected, atol=0.05, rtol=0)


def test_only_the_chosen_images_change():
    images, factors = torch.ones(4, 2, 2, 3), torch.tensor([2.0, 3, 4, 5])
    distortions.change(
        images, torch.tensor([False, True, False, True]), augment.brightness, factors
    )
    assert images.mean(dim=(1, 2, 3)).tolist() == [1, 3, 1, 5]


def alike(ours, theirs):
    """Kolmogorov and Smirnov's test of each column, at a level of one in a million."""
    points = torch.cat([ours, theirs]).T.contiguous()
    a, b = (
        torch.searchsorted(sample.T.contiguous().sort().values, points, right=True) / len(sample)
        for sample in (ours, theirs)
    )
    return (a - b).abs().max() < math.sqrt(7.25 * (1 / len(ours) + 1 / len(theirs)))


def test_mocos_boxes_are_drawn_as_torchvisions():
    draw = partial(T.RandomResizedCrop.get_params, torch.empty(3, 32, 32), (0.2, 1), (3 / 4, 4 / 3))
    boxes = moco._boxes(20_000, 32).T
    assert alike(boxes, torch.tensor([draw() for _ in range(2000)]).float())
    assert boxes.min() == 0 and (boxes[:, :2] + boxes[:, 2:]).max() == 32


@pytest.mark.parametrize("view", moco.views(16), ids=["first", "second"])
def test_a_view_draws_for_each_image_as_its_streamed_form_does(view):
    def summary(x):
        colour, tilt = (x[..., 0] - x[..., 2]).abs(), x[:, :, :8] - x[:, :, 8:]
        parts = x[..., 1].flatten(1), colour.flatten(1), tilt.flatten(1)
        return torch.stack([*(p.mean(1) for p in parts), x.flatten(1).std(1)], dim=1).round()

    image = pictures(1, 16)[0] / 2 + torch.linspace(0, 1, 16)[:, None] * torch.tensor([120, 60, 0])
    theirs = torch.stack([through_pillow(view, image) for _ in range(400)])
    ours = augmented(image.byte().expand(2000, -1, -1, -1), [view])
    assert alike(summary(ours), summary(theirs))


def test_each_image_draws_its_own_pair_of_the_policy(monkeypatch):
    """Each operation leaves its number in the image, so that the pair can be read off."""
    names = list(PILLOW)

    def numbered(x, name, level):
        return 200 * x + 10 * names.index(name) + 10 + abs(level)

    monkeypatch.setattr(autoaugment, "policy_operation", numbered)
    found = autoaugment.auto_augment(torch.zeros(50_000, 1, 1, 1)).flatten().long()
    expected = torch.zeros(200**2)
    for pair in T.AutoAugment(T.AutoAugmentPolicy.CIFAR10).policies:
        (a, p), (b, q) = ((10 * names.index(n) + 10 + (v or 0), p) for n, p, v in pair)
        outcomes = (0, (1 - p) * (1 - q)), (a, p * (1 - q)), (b, (1 - p) * q), (200 * a + b, p * q)
        for code, chance in outcomes:
            expected[code] += chance / 25 * len(found)
    assert ((found.bincount(minlength=200**2) - expected).abs() <= 6 * expected.sqrt()).all()


@pytest.mark.parametrize("augmentation", ["two views", moco.views(16)], ids=["tagfex", "moco"])
def test_a_gpu_augments_in_place_of_the_host(augmentation, simulated_cuda):
    images = pictures(400, 16).byte().to("cuda", non_blocking=True)
    found = augmented(images, augmentation)
    assert found.is_cuda and found.shape == (800, 16, 16, 3)
    assert not simulated_cuda.waits or augmentation == "two views"  # a few of torchvision's wait
    assert found.is_contiguous() and found.min() >= 0 and found.max() <= 255.001
