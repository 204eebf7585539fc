"""The whole paper on one page: python -m cilref.walkthrough [FOLDER]

It trains three small networks on classes that arrive in steps, and prints Figure 2 and a cell of
Table 1, in about a minute. FOLDER has a folder of images for each class; without it, shapes are
drawn. On the same --data, `run.py reproduce --table 1 --classes 12 --split b0-3 --jobs 1` agrees.
"""

import sys
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import torch
from torch import Tensor

from cilref import forgetting, splits
from cilref.config import PENALTIES, Config, InputError
from cilref.data.folders import Folder
from cilref.data.shapes import Shapes
from cilref.data.sources import Source
from cilref.data.tensors import Data, draw_probes, in_memory, sample_by_class
from cilref.enumeration.classifiers import all_outputs, exact_mode
from cilref.interactions import harsanyi, log_odds, normaliser
from cilref.learners import Finetune
from cilref.networks import Network, frozen_copy, resnet
from cilref.training import learn_steps

CLASSES, STEPS, IMAGES_PER_CLASS, EPOCHS, PROBES = 12, 3, 150, 8, 10
PATCHES = splits.draw_patches(12)  # Appendix H: the variables are 12 cells of an 8×8 grid


def main(source: Source) -> None:
    # §3.1. Shuffle the classes, and deal them out to the steps.
    names = [source.classes[i] for i in splits.class_order(len(source.classes))[:CLASSES]]
    if len(names) < 3:
        raise InputError(f"forgetting needs three classes, and {source.name} has {len(names)}")
    sizes = splits.step_sizes(f"b0-{min(STEPS, len(names) - 1)}", len(names))
    steps, data = splits.step_classes(sizes), in_memory(source, names, 32, torch.device("cpu"))
    config = Config(source.name, tuple(names), sizes, "finetune", "resnet8w8", batch_size=32)
    config = replace(config, epochs=EPOCHS, per_class=IMAGES_PER_CLASS)
    print(f"{len(names)} classes of {source.name}, in steps of {sizes}", *data.notes, sep="\n")

    # Figure 2. Of the interactions that f_k used for its own classes, what does a later f_t keep?
    baseline, pairs = train(config, data), {}
    for k, t in combinations(range(len(steps)), 2):
        before, after = (interactions(baseline[i], data, steps[k]) for i in (k, t))
        parts = torch.stack(forgetting.forgotten_and_preserved(before, after))  # Eq. 4
        pairs[k, t] = forgetting.mean_by_order(parts).mean(dim=1)  # over subsets, then images
    forget, preserve = forgetting.mean_over_steps(pairs)  # Eq. 5
    print(f"\nFigure 2\norder  {'forgotten':36}preserved")
    longest = float(torch.maximum(forget, preserve).max())
    for m, (lost, kept) in enumerate(zip(forget.tolist(), preserve.tolist(), strict=True), 1):
        print(f"{m:5}  {bar(lost, longest):36}{bar(kept, longest)}")

    # Table 1. Keep a network from using high or low orders (Eq. 10). Does it forget more?
    print("\nTable 1\nmodel         just learned      FM     ΔFM")
    base_fm = score("baseline", baseline, data, steps, None)
    for orders, (m1, m2) in PENALTIES.items():  # a model is named after the orders that it keeps
        penalised = train(replace(config, penalty=(m1, m2)), data)
        score(f"{orders}-order", penalised, data, steps, base_fm)
    print(f"ΔFM cannot pass {forgetting.delta_fm_ceiling(base_fm):.3f}. This is one seed.")


def train(config: Config, data: Data) -> list[Network]:
    """Algorithm 1: f_1, …, f_T. Each starts from the one before, and sees only new classes."""
    torch.manual_seed(config.seed)
    learner = Finetune(config, *resnet(config.backbone))
    return [frozen_copy(network) for network in learn_steps(learner, config, data)]


def interactions(network: Network, data: Data, classes: range) -> Tensor:
    """I(S) for every subset S of the patches, on a few test images. -> [images, 2**n]."""
    probes = draw_probes(sample_by_class(data.test.labels, classes, None), PROBES)
    images, labels = next(data.batches(data.test, [probes]))
    variables, values = data.variables(PATCHES), []
    with exact_mode(network):
        for x, label in zip(images, labels.tolist(), strict=True):
            logits = all_outputs(network, x, data.baseline, variables, len(PATCHES))  # of every x_S
            values.append(log_odds(logits, label))  # Eq. 1
    f = torch.stack(values)
    return harsanyi(f) / normaliser(f)  # Eq. 2, and Appendix H


def score(
    name: str, networks: list[Network], data: Data, steps: list[range], base_fm: Tensor | None
) -> Tensor:
    """Print a model's row of Table 1, and return its FM."""
    accuracy = torch.zeros(len(steps), len(steps), dtype=torch.float64)  # [step k, network t]
    for k, classes in enumerate(steps):
        images = torch.cat(sample_by_class(data.test.labels, classes, None))
        for t in range(k, len(steps)):
            batches = data.batches(data.test, images.split(32))
            right = sum(int((networks[t](x).argmax(dim=1) == y).sum()) for x, y in batches)
            accuracy[k, t] = right / len(images)
    fm = forgetting.forgetting_measure(accuracy)  # Eq. 11
    delta = "" if base_fm is None else f"{forgetting.delta_fm(base_fm, fm):+8.3f}"
    print(f"{name:14}{accuracy.diagonal().mean():12.3f}{fm:8.3f}{delta}")
    return fm


def bar(value: float, longest: float) -> str:
    return f"{value:.5f} " + "█" * (round(26 * value / longest) if longest > 0 else 0)


if __name__ == "__main__":
    sys.stdout.reconfigure(encoding="utf-8", line_buffering=True)  # type: ignore[union-attr]
    try:
        main(Folder(Path(sys.argv[1])) if sys.argv[1:] else Shapes())
    except (InputError, OSError) as error:
        sys.exit(f"{error}\nusage: python -m cilref.walkthrough [FOLDER]")
