"""What `bench` times. Ours and its baseline take turns, so that a busy moment hits both."""

import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from cilref.config import BACKBONES, Options
from cilref.data.shapes import Shapes
from cilref.data.tensors import CIFAR_STATISTICS, Resident
from cilref.enumeration.classifiers import exact_mode, extract_interactions
from cilref.enumeration.paths import shared_outputs
from cilref.interactions import harsanyi, log_odds, mask, patch_variables
from cilref.networks import Network, linear, resnet
from cilref.runs import planning, setup
from cilref.runs.measuring import Measurer
from cilref.runs.store import Run
from cilref.splits import draw_patches
from cilref.training import Step

_Work = Callable[[], Any]


@dataclass
class Timing:
    name: str
    ours: list[float]  # seconds
    baseline: list[float] = field(default_factory=list)
    peak: int | None = None  # MB
    detail: list[Any] = field(default_factory=list)


def enumeration(
    name: str, size: int, probes: int, device: torch.device, quick: bool
) -> list[Timing]:
    """Seconds an image. The plain loop goes at a steady pace, so it is timed on an eighth."""
    model, images, baseline, variables = _game(name, size, probes, 12, device)
    subsets, bits = torch.arange(512, device=device), variables.to(device)

    def ours(x: Tensor) -> Tensor:
        if name in BACKBONES:  # as in a run, with no check of the model
            return harsanyi(log_odds(shared_outputs(model, x, baseline, variables, 12), 0))
        return extract_interactions(model, x, 0, baseline=baseline)

    def plain(subsets: Tensor, batch: int, x: Tensor = images[0]) -> Tensor:
        return torch.cat([model(mask(x, baseline.to(x), bits, S)) for S in subsets.split(batch)])

    with exact_mode(model):
        with FlopCounterMode(display=False) as our_count:
            found = ours(images[0])
        timing = Timing(f"{name}, {size} px", [], peak=_peak(device))
        with FlopCounterMode(display=False) as plain_count:
            model(images[:1])
        sizes = [16, 32, 64, 128] if size == 32 else [2, 4, 8, 16]
        sizes = [4 * batch for batch in sizes] if device.type == "cuda" else sizes
        trials = {b: partial(plain, subsets[: sizes[-1]], b) for b in sizes}
        batch = min(sizes, key=lambda b: min(_seconds(trials[b], device) for _ in range(2)))
        for _ in range(3):
            timing.baseline.append(8 * _seconds(partial(plain, subsets, batch), device))
            timing.ours.append(_seconds(lambda: [*map(ours, images)], device) / probes)
        usual = harsanyi(log_odds(plain(subsets[:256], batch), 0))  # I(S) of the first 8 patches
        model.double()
        exact = harsanyi(log_odds(plain(subsets[:256], batch, images[0].double()), 0))
    errors = [1e6 * float((effects - exact).abs().mean()) for effects in (usual, found[:256])]
    counts = [plain_count.get_total_flops() * 4096 / 2e9, our_count.get_total_flops() / 2e9]
    timing.detail = [batch, *counts, *errors]
    return [timing]


def growth(backbone: str, n: int, device: torch.device, quick: bool) -> list[Timing]:
    model, images, baseline, variables = _game(backbone, 32, 1, n, device)
    with exact_mode(model):
        once = partial(shared_outputs, model, images[0], baseline, variables, n)
        times = [_seconds(once, device)]
        if times[0] < 30:  # or else the index tables are a negligible part of it
            times = [_seconds(once, device) for _ in range(3)]
    return [Timing(f"{backbone}, n = {n}", times, peak=_peak(device))]


def growing_network(device: torch.device, quick: bool) -> list[Timing]:
    """All 55 (network, step) pairs of a 10-step DER run, written to disk and summarised."""

    class Ours(Measurer):
        def _can_anticipate(self, k: int) -> bool:
            return False  # Eq. 21 would add pairs that cost us nothing, and flatter the ratio

    class Afresh(Ours):
        def _logits(self, network: nn.Module, x: Tensor, features: Any) -> Tensor:
            return super()._logits(network, x, {})

    plan = _plan(Options(split="b0-10", classes=20, probes=1 if quick else 4))
    data, branches = setup.data(plan, device), [resnet("resnet8")[0] for _ in range(10)]
    networks = [Network(branches[:t], linear(64 * t, 2 * t)).to(device) for t in range(1, 11)]

    def ignore(*_: Any) -> None:
        pass

    def measure(kind: type[Measurer]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            measurer = kind(replace(plan, run=Run(Path(folder))), data, ignore, ignore)
            for t, network in enumerate(networks, 1):
                measurer.add(t, network)

    return [_race("10-step DER run", partial(measure, Ours), partial(measure, Afresh), device, 2)]


def eq2(device: torch.device, quick: bool) -> list[Timing]:
    values = torch.randn(4096, dtype=torch.float64)
    timing = Timing("Eq. 2 alone", [], peak=_peak(torch.device("cpu")))
    for _ in range(3):
        timing.ours.append(_seconds(lambda: [harsanyi(values) for _ in range(200)], device) / 200)
        if find_spec("shapiq"):
            from shapiq import ExactComputer

            bits = 2 ** torch.arange(12).numpy()
            computer = ExactComputer(
                n_players=12, game=lambda S, bits=bits: values.numpy()[S @ bits]
            )
            assert len(computer.game_values) == 4096  # evaluated before the clock starts
            timing.baseline.append(_seconds(partial(computer, "Moebius", 12), device))
    return [timing]


def epochs(device: torch.device, quick: bool) -> list[Timing]:
    """A plain epoch against the usual PyTorch one, and each penalised epoch against the plain."""
    from torchvision import transforms as T

    plan = _plan(Options(split="4", epochs=1))
    data, images = setup.data(plan, device), torch.arange(0, 2000, 4 if quick else 1)
    assert isinstance(data.train, Resident)

    def ours(penalty: tuple[float, float] | None) -> Callable[[], None]:
        config, learner = replace(plan.config, penalty=penalty), setup.learner(plan, data)
        learner.grow(4)
        learner.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        return lambda: learner.learn(Step(1, 0, 4, None, images, config, data))

    pictures = [T.ToPILImage()(x.permute(2, 0, 1)) for x in data.train.pixels.cpu()[images]]
    augment = [T.RandomCrop(32, 4), T.RandomHorizontalFlip(), T.ColorJitter(63 / 255)]
    transform = T.Compose([*augment, T.ToTensor(), T.Normalize(*CIFAR_STATISTICS)])
    pairs: Any = list(zip(pictures, data.train.labels[images], strict=True))
    collate = lambda batch: torch.utils.data.default_collate([(transform(x), y) for x, y in batch])  # noqa: E731
    loader = torch.utils.data.DataLoader(
        pairs, plan.config.batch_size, shuffle=True, collate_fn=collate
    )
    model = Network([resnet("resnet8")[0]], linear(64, 4)).to(device)
    optimiser = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=5e-4)

    def usual() -> None:
        for x, y in loader:
            optimiser.zero_grad()
            F.cross_entropy(model(x.to(device)), y.to(device)).backward()
            optimiser.step()

    repeats = 2 if quick else 5
    timings = [_race("training epoch", ours(None), usual, device, repeats)]
    for m in ((0, 0.3), (0.7, 1)):
        timings.append(_race(f"penalty {m}", ours(m), ours(None), device, repeats))
    return timings


def peak_rate(device: torch.device) -> float:
    """Billions of float32 multiply-adds a second."""
    a = torch.randn(2048, 2048, device=device)
    with exact_mode(nn.Identity()):
        return 2048**3 / min(_seconds(lambda: a @ a, device) for _ in range(8)) / 1e9


def _plan(options: Options) -> planning.Plan:
    return planning.plan(replace(options, scale="small", data="shapes"), Shapes(), Path())


def _game(
    backbone: str, size: int, probes: int, n: int, device: torch.device
) -> tuple[nn.Module, Tensor, Tensor, Tensor]:
    """A seeded network with real BatchNorm statistics, images, a baseline and the variables."""
    torch.manual_seed(0)
    model = _classifier(backbone, size).to(device)
    pixels = torch.from_numpy(Shapes().read(range(8 + probes), size)).permute(0, 3, 1, 2)
    images = (pixels.contiguous().to(device) - 80.0) / 50
    torch.optim.swa_utils.update_bn([images[:8]], model)
    return model, images[8:], images[:8].mean(dim=0), patch_variables(draw_patches(n), size, size)


def _classifier(name: str, size: int) -> nn.Module:
    if name in BACKBONES:
        branch, width = resnet(name, size)
        return Network([branch], linear(width, 100))
    from torchvision import models

    if name != "vit":
        return models.get_model(name, num_classes=100)
    vit = models.VisionTransformer(size, 4, 4, 3, 96, 192, num_classes=100)
    vit.heads = linear(96, 100)  # its own starts at zero
    return vit


def _race(name: str, ours: _Work, baseline: _Work, device: torch.device, repeats: int) -> Timing:
    ours()
    timing = Timing(name, [], peak=_peak(device))
    for _ in range(repeats):
        timing.baseline.append(_seconds(baseline, device))
        timing.ours.append(_seconds(ours, device))
    return timing


def _seconds(work: _Work, device: torch.device) -> float:
    start = time.perf_counter()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - start


def _peak(device: torch.device) -> int | None:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) // 10**6
    if sys.platform == "win32":
        return None
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit // 10**6


_DEEP = "resnet20 resnet32 resnet18 resnet34 vgg11_bn mobilenet_v2 vit".split()
ROWS: dict[str, Callable[[torch.device, bool], list[Timing]]] = {
    "resnet8": partial(enumeration, "resnet8", 32, 40),
    **{name: partial(enumeration, name, 32, 1) for name in _DEEP},
    "resnet18-224": partial(enumeration, "resnet18", 224, 1),
    "der": growing_network,
    "eq2": eq2,
    "epoch": epochs,
    **{f"{b}-n{n}": partial(growth, b, n) for b in ("resnet8", "resnet18") for n in (8, 16)},
}
QUICK = ("resnet8", "der", "eq2", "epoch")
