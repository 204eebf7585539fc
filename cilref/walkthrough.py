"""The whole paper on one page: python -m cilref.walkthrough [DATA]

It trains three small networks on classes that arrive in steps, and prints Figure 2 and one column
of Table 1, in about a minute. DATA is anything that `--data` takes. Without it, the walkthrough
uses CIFAR-100 if that has been downloaded, and generated shapes if not.

The loops and equations are written plainly here. Tests hold them equal to the package's fast ones.
"""

import sys
from copy import deepcopy
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilref.commands.options import Options
from cilref.config import InputError
from cilref.data import cifar
from cilref.data.choosing import open_source
from cilref.data.sources import Source
from cilref.networks import linear, resnet
from cilref.penalty import entropy_share, interaction_loss
from cilref.splits import class_order, draw_patches, spread, step_classes

CLASSES = 12
STEPS = 3
IMAGES_PER_CLASS = 100
EPOCHS = 8
SEED = 1
PROBES = 10  # how many test images of each step are explained

# Appendix H. An image is cut into 8×8 cells of 4×4 pixels, and a few cells are the variables. The
# paper takes 12. A subset S of them is an integer whose bit i says that patch i is visible.
PATCHES = draw_patches(8)
SUBSETS = torch.arange(2 ** len(PATCHES))
ORDERS = torch.tensor([S.bit_count() for S in SUBSETS.tolist()])  # the order of S is its size

Step = tuple[Tensor, Tensor]  # the images of one step's classes, and their labels


def main(source: Source) -> None:
    train_steps, test_steps = load(source)
    baseline = torch.cat([images for images, _ in train_steps]).mean(dim=0)  # what a mask shows

    # Figure 2. Of the interactions that f_k used for its own classes, what does a later f_t keep?
    networks = train(train_steps, baseline, penalty=None)
    forget, preserve = forgetting_by_order(networks, test_steps, baseline)
    print_figure_2(forget, preserve)

    # Table 1. Keep a network from using some orders. Does it then forget more? The paper names
    # each model after the orders that it is left with.
    accuracy = {"baseline": accuracies(networks, test_steps)}
    met = {}
    for name, penalty in {"low-order": (0.7, 1.0), "high-order": (0.0, 0.3)}.items():
        networks = train(train_steps, baseline, penalty)
        accuracy[name] = accuracies(networks, test_steps)
        # Did the penalty take hold? Eq. 9 on test images, as a share of its maximum.
        pairs = zip(networks, test_steps, strict=True)
        met[name] = fmean(entropy_share(f, images, baseline, *penalty) for f, (images, _) in pairs)
    print_table_1(accuracy, met)


def load(source: Source) -> tuple[list[Step], list[Step]]:
    """§3.1: shuffle the classes, and deal them out to the steps. -> training steps, test steps."""
    names = [source.classes[i] for i in class_order(len(source.classes))[:CLASSES]]
    if len(names) < 4:
        raise InputError(f"two steps need four classes, and {source.name} has only {len(names)}")
    steps = step_classes(spread(len(names), min(STEPS, len(names) // 2)))

    def read(labels: range, part: int) -> Step:
        items = [source.items(names[label])[part][:IMAGES_PER_CLASS] for label in labels]
        pixels = torch.cat([torch.tensor(source.read(each, 32)) for each in items])
        images = (pixels.permute(0, 3, 1, 2) - 128.0) / 64
        counts = torch.tensor([len(each) for each in items])
        return images, torch.tensor(labels).repeat_interleave(counts)

    train_steps = [read(labels, part=0) for labels in steps]
    test_steps = [read(labels, part=1) for labels in steps]
    print(f"{len(names)} classes of {source.name}, in {len(steps)} steps.", *source.notes)
    return train_steps, test_steps


def train(
    steps: list[Step], baseline: Tensor, penalty: tuple[float, float] | None
) -> list[nn.Module]:
    """Algorithm 1 at each step, on the new classes only. -> the networks f_1, …, f_T."""
    torch.manual_seed(SEED)
    backbone, features = resnet("resnet8w8")
    head: nn.Module | None = None
    networks: list[nn.Module] = []
    for images, labels in steps:
        head = linear(features, int(labels.max()) + 1, old=head)  # one more row for each new class
        network = nn.Sequential(backbone, head).train()
        optimiser = torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.9, weight_decay=5e-4)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, EPOCHS)
        for _ in range(EPOCHS):
            for batch in torch.randperm(len(images)).split(32):
                x, y = images[batch], labels[batch]
                logits = network(x)
                loss = F.cross_entropy(logits, y)  # over all classes, as in `--cross-entropy all`
                if penalty:
                    # Eq. 7: mask x at random, so that the shares m1 and m2 of it stay visible, and
                    # subtract the two outputs. Eq. 9: take the entropy of that difference.
                    entropy = interaction_loss(network, x, baseline, *penalty, logits=logits)
                    loss = loss - entropy  # Eq. 10, with α = 1
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
            schedule.step()
        networks.append(deepcopy(network).eval().requires_grad_(False))
    return networks


def mask(image: Tensor, baseline: Tensor, S: int) -> Tensor:
    """x_S: the image, with the baseline in place of every patch that is not in S."""
    masked = image.clone()
    for i, cell in enumerate(PATCHES):
        if not S & 2**i:
            top, left = 4 * (cell // 8), 4 * (cell % 8)
            rows, columns = slice(top, top + 4), slice(left, left + 4)
            masked[:, rows, columns] = baseline[:, rows, columns]
    return masked


def interactions(network: nn.Module, image: Tensor, label: int, baseline: Tensor) -> Tensor:
    """I(S) for every subset S. They add up to the network's output on the image. -> [2**n]."""
    masked = torch.stack([mask(image, baseline, S) for S in SUBSETS.tolist()])
    logits = torch.cat([network(batch) for batch in masked.split(128)]).double()

    # Eq. 1: f(x_S) = log(p / (1 − p)), where p is the probability of the true class.
    is_other = torch.arange(logits.shape[1]) != label
    f = logits[:, label] - logits[:, is_other].logsumexp(dim=1)

    # Eq. 2: I(S) = Σ_{U ⊆ S} (−1)^(|S| − |U|) · f(x_U). It is a matrix, with a row for each S.
    S, U = SUBSETS[:, None], SUBSETS[None, :]
    is_subset = (U & S) == U
    sign = (-1.0) ** (ORDERS[S] - ORDERS[U])
    return torch.where(is_subset, sign, 0).double() @ f


def explain(network: nn.Module, step: Step, baseline: Tensor) -> Tensor:
    """The interactions of a few images, spread over the step's classes. -> [probes, 2**n]."""
    images, labels = step
    probes = torch.linspace(0, len(images) - 1, min(PROBES, len(images))).long()
    effects = [interactions(network, images[i], int(labels[i]), baseline) for i in probes]
    # Appendix H: networks differ in scale, so divide by the mean of |f(x) − f(x_∅)|. That
    # difference is the sum of all the interactions but I(∅).
    scale = torch.stack([each[1:].sum().abs() for each in effects]).mean()
    return torch.stack(effects) / scale


def forgetting_by_order(networks: list[nn.Module], steps: list[Step], baseline: Tensor) -> Tensor:
    """How much is forgotten, and how much preserved, of each order from 1 to n. -> [2, n]."""
    learned = [explain(networks[k], steps[k], baseline) for k in range(len(steps) - 1)]
    by_network = []
    for t in range(1, len(steps)):
        by_old_step = []
        for k in range(t):
            before = learned[k]
            after = explain(networks[t], steps[k], baseline)
            # Eq. 4: what the two networks share, in sign and in size, is preserved.
            same_sign = before * after > 0
            preserved = torch.where(same_sign, torch.minimum(before.abs(), after.abs()), 0)
            forgotten = before.abs() - preserved
            # Eq. 5 is four means: over images, old steps k, networks t, and each order's subsets.
            by_old_step.append(torch.stack([forgotten.mean(dim=0), preserved.mean(dim=0)]))
        by_network.append(torch.stack(by_old_step).mean(dim=0))
    means = torch.stack(by_network).mean(dim=0)
    return torch.stack([means[:, m == ORDERS].mean(dim=1) for m in ORDERS.unique()[1:]], dim=1)


def accuracies(networks: list[nn.Module], steps: list[Step]) -> Tensor:
    """Row k, column t is the accuracy of network t on the classes of step k. -> [T, T]."""
    accuracy = torch.zeros(len(steps), len(steps))
    for k, (images, labels) in enumerate(steps):
        for t in range(k, len(steps)):
            accuracy[k, t] = (networks[t](images).argmax(dim=1) == labels).float().mean()
    return accuracy


def forgetting_measure(accuracy: Tensor) -> float:
    """Eq. 11: how far each old step's accuracy falls, from its best to its last, on average."""
    falls = [accuracy[k, k:-1].max() - accuracy[k, -1] for k in range(len(accuracy) - 1)]
    return float(sum(falls) / len(falls))


def print_figure_2(forget: Tensor, preserve: Tensor) -> None:
    def bar(value: Tensor) -> str:
        length = (26 * value / max(forget.max(), preserve.max())).nan_to_num()
        return f"{value:.5f} " + "█" * int(length.round())

    print(f"\nFigure 2: the mean strength of an interaction\norder  {'forgotten':36}preserved")
    for m, (lost, kept) in enumerate(zip(forget, preserve, strict=True), 1):
        print(f"{m:5}  {bar(lost):36}{bar(kept)}")
    print("The paper finds 6 times as much forgotten as preserved, and most at low orders.")
    ratio = forget.sum() / preserve.sum()
    worst = int(forget.argmax()) + 1
    print(f"This run finds {ratio:.1f} times as much, and most at order {worst}.")


def print_table_1(accuracy: dict[str, Tensor], met: dict[str, float]) -> None:
    fm = {name: forgetting_measure(matrix) for name, matrix in accuracy.items()}
    print("\nTable 1: accuracy on the old steps' classes")
    print("model       when learned  at the end     FM     ΔFM  penalty met")
    for name, matrix in accuracy.items():
        learned = matrix.diagonal()[:-1].mean()
        last = matrix[:-1, -1].mean()
        change = fm[name] - fm["baseline"]
        share = f"{met[name]:13.0%}" if name in met else ""
        print(f"{name:12}{learned:12.3f}{last:12.3f}{fm[name]:7.3f}{change:+8.3f}{share}")
    print("The paper finds that ΔFM is larger for the high-order model than for the low-order one.")
    found = "it is" if fm["high-order"] > fm["low-order"] else "it is not"
    print(f"In this run {found}, but one seed cannot tell that from noise.")
    if all(matrix[:-1, -1].mean() < 0.1 for matrix in accuracy.values()):
        print("Every model ends near 0, so here ΔFM measures learning, and not forgetting.")


if __name__ == "__main__":
    sys.stdout.reconfigure(encoding="utf-8", line_buffering=True)  # type: ignore[union-attr]
    at_hand = "cifar100" if cifar.on_disk() else "shapes"
    try:
        main(open_source(Options(data=sys.argv[1] if sys.argv[1:] else at_hand)))
    except (InputError, OSError) as error:
        sys.exit(f"{error}\nusage: python -m cilref.walkthrough [DATA]")
