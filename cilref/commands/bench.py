"""`bench`: our fast paths beside the plain ones, taking turns so that a busy moment hits both."""

import platform
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.nn.functional as F
from rich.console import Console
from torch import Tensor, nn
from torchvision import transforms
from torchvision.models import VisionTransformer

from cilref.commands.options import Options
from cilref.config import InputError
from cilref.data.shapes import Shapes
from cilref.data.tensors import Resident
from cilref.enumeration.extracting import extract_interactions
from cilref.enumeration.modes import exact_mode
from cilref.experiments import building, devices
from cilref.interactions import harsanyi, log_odds, mask, patch_variables
from cilref.networks import Network, linear, move, resnet
from cilref.reports.blocks import Report, Table
from cilref.runs import planning
from cilref.samples import CIFAR_STATISTICS, Data
from cilref.splits import draw_patches
from cilref.training import Step

ROWS = "resnet8 resnet8-padded resnet32 resnet32-padded resnet18 vit epoch".split()
_QUICK = "resnet8 resnet8-padded vit epoch".split()
_COLUMNS = ["work", "plain ms", "ours ms", "times as fast", "± %", "plain error", "our error"]
_Work = Callable[[], Any]


def run(quick: bool, only: list[str], device_name: str | None, console: Console) -> Report:
    unknown = set(only) - set(ROWS)
    if unknown:
        raise InputError(f"there is no row {min(unknown)!r}: use {', '.join(ROWS)}")
    device = devices.opened(devices.device(device_name))
    if device.type == "mps":
        raise InputError("bench compares with float64, which mps lacks: use --device cpu")
    rows = []
    for name in only or (_QUICK if quick else ROWS):
        console.print(f"Timing {name}…")
        numbers = _epoch(device) if name == "epoch" else _enumeration(name, device)
        rows.append([name, *numbers])
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    notes = [
        f"This ran on {where}: {torch.get_num_threads()} threads, torch {torch.__version__}.",
        "± is half the range of the five ratios. An error is the mean |I − I_float64|, in "
        "millionths. docs/performance.md describes each row.",
    ]
    table = Table("Median times", _COLUMNS, rows)
    return Report("bench", "Speed", "generated data", "quick" if quick else "full", [table], notes)


def _enumeration(name: str, device: torch.device) -> list[Any]:
    """`extract_interactions` on one image, beside a plain loop at its best batch size."""
    torch.manual_seed(0)
    pixels = torch.from_numpy(Shapes().read(range(9), 32)).permute(0, 3, 1, 2).contiguous()
    images = (pixels.to(device) - 80.0) / 50
    model = _classifier(name).to(device)
    torch.optim.swa_utils.update_bn([images], model)
    x = images[0]
    baseline = images.mean(dim=0)
    max_order = 3 if name == "vit" else None
    variables = patch_variables(draw_patches(), 32, 32).to(device)

    def ours() -> Tensor:
        return extract_interactions(model, x, 0, baseline=baseline, max_order=max_order)

    def plain(batch: int, x: Tensor = x) -> Tensor:
        """The subsets of the first nine patches: an eighth of a loop whose pace is steady."""
        subsets = torch.arange(512, device=device).split(batch)
        logits = torch.cat([model(mask(x, baseline.to(x), variables, S)) for S in subsets])
        return harsanyi(log_odds(logits, 0))

    with exact_mode(model):
        sizes = [16, 32, 64, 128] if device.type == "cpu" else [128, 256, 512]
        batch = min(sizes, key=lambda size: _seconds(partial(plain, size), device))
        speed = _race(ours, partial(plain, batch), device, plain_share=1 / 8)
        found = plain(batch), ours()[:512]
        model.double()
        exact = plain(batch, x.double())
    measured = found[1].isfinite()  # the orders up to `max_order`
    errors = [1e6 * float((each - exact)[measured].abs().mean()) for each in found]
    return [*speed, *errors]


def _classifier(name: str) -> nn.Module:
    if name == "vit":
        vit = VisionTransformer(32, 4, 4, 3, 96, 192)
        vit.heads = linear(96, 100)  # its own starts at zero
        return vit
    branch, width = resnet(name.removesuffix("-padded"))
    if name.endswith("-padded"):
        for stage in ("stage2", "stage3"):
            branch.set_submodule(f"{stage}.0.shortcut", _PaddedShortcut())
    return Network([branch], linear(width, 100))


class _PaddedShortcut(nn.Module):
    """The shortcut of PyCIL's CIFAR ResNets: subsample, then double the channels with zeros."""

    def forward(self, x: Tensor) -> Tensor:
        x = F.avg_pool2d(x, 1, 2)
        return torch.cat([x, x.mul(0)], dim=1)


def _epoch(device: torch.device) -> list[Any]:
    """A ResNet-8's epoch on 2,000 images, beside a DataLoader with torchvision's transforms."""
    options = Options(data="shapes", scale="small", split="4", epochs=1)
    plan = planning.plan(options, Shapes(), Path())
    data = building.data(plan, device)
    images = torch.arange(2000)
    learner = building.learner(plan, data)
    learner.grow(4)
    move(learner, device)
    loader = _usual_loader(data, images, plan.config.batch_size)
    model = Network([resnet("resnet8")[0]], linear(64, 4)).to(device)
    optimiser = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=5e-4)

    def plain() -> None:
        for x, y in loader:
            optimiser.zero_grad()
            F.cross_entropy(model(x.to(device)), y.to(device)).backward()
            optimiser.step()

    def ours() -> None:
        learner.learn(Step(1, 0, 4, None, images, plan.config, data))

    return [*_race(ours, plain, device), None, None]


def _usual_loader(data: Data, images: Tensor, batch_size: int) -> Any:
    """A DataLoader that augments these training images one by one, with torchvision."""
    assert isinstance(data.train, Resident)
    pictures = map(transforms.ToPILImage(), data.train.pixels.cpu()[images].permute(0, 3, 1, 2))
    samples: Any = list(zip(pictures, data.train.labels[images], strict=True))
    transform = transforms.Compose(
        [
            transforms.RandomCrop(32, 4),
            transforms.RandomHorizontalFlip(),
            transforms.ColorJitter(63 / 255),
            transforms.ToTensor(),
            transforms.Normalize(*CIFAR_STATISTICS),
        ]
    )

    def collate(batch: list[Any]) -> Any:
        return torch.utils.data.default_collate([(transform(x), y) for x, y in batch])

    return torch.utils.data.DataLoader(samples, batch_size, True, collate_fn=collate)


def _race(ours: _Work, plain: _Work, device: torch.device, plain_share: float = 1) -> list[float]:
    """The first four numbers of a row. `plain` does `plain_share` of the work that `ours` does."""
    ours()  # the first call builds index tables, and loads kernels
    slow = []
    fast = []
    for _ in range(5):
        slow.append(1000 * _seconds(plain, device) / plain_share)
        fast.append(1000 * _seconds(ours, device))
    ratios = [a / b for a, b in zip(slow, fast, strict=True)]
    spread = round(50 * (max(ratios) - min(ratios)) / median(ratios))
    return [median(slow), median(fast), median(ratios), spread]


def _seconds(work: _Work, device: torch.device) -> float:
    """The mean of as many calls as fill a quarter of a second, or of one."""
    start = time.perf_counter()
    calls = 0
    while time.perf_counter() - start < 0.25:
        work()
        calls += 1
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    return (time.perf_counter() - start) / calls
