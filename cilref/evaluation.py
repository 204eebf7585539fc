"""From trained networks to the paper's numbers: the accuracies behind FM, and Figure 2.

Everything here takes and gives tensors, and steps count from 0. `accuracy_matrix` and `figure_2`
are the plain loops. The commands do the same from saved files, in `measuring/scores.py` and
`measuring/means.py`, with the smaller functions here.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from cilref import forgetting, interactions

Model = Callable[[Tensor], Tensor]  # in eval mode, from a batch of inputs to its logits
Labelled = tuple[Tensor, Tensor]  # some inputs of one step, and their labels


def accuracy(logits: Tensor, labels: Tensor) -> float:
    """Acc of Eq. 11: all the classes seen so far compete. [N, C] and [N]."""
    right = logits.argmax(dim=1) == labels
    return int(right.sum()) / len(labels)


def within_step_accuracy(logits: Tensor, labels: Tensor, own: range) -> float:
    """The same, when only the step's `own` classes compete. The field calls this Task-IL."""
    return accuracy(logits[:, own.start : own.stop], labels - own.start)


def refitted_accuracy(features: Tensor, labels: Tensor) -> float:
    """What the features still hold: the accuracy of a linear head that is fitted anew on them.

    The head is a ridge regression on standardised features, with a penalty of 0.01 an image. Each
    image is classified by the head of all the others. [N, D] and [N].
    """
    X = interactions.as_float64(features)
    X = X - X.mean(dim=0)
    spread = X.square().mean(dim=0).sqrt()
    X = X / spread.where(spread > 0, 1)
    if X.shape[1] > len(X):  # N columns can give the same products between images
        X = torch.linalg.qr(X.T, mode="r").R.T
    labels = labels.unique(return_inverse=True)[1].to(X.device)
    Y = F.one_hot(labels).to(X)

    # The fit is H Y, where H = 1/N + X (XᵀX + λI)⁻¹ Xᵀ. Leaving image i out of the fit divides its
    # residual by 1 − H_ii, so one solution serves for all N heads.
    ridge = 0.01 * len(X) * torch.eye(X.shape[1]).to(X)
    solved = torch.linalg.solve(X.T @ X + ridge, X.T).T
    residual = Y - Y.mean(dim=0) - solved @ (X.T @ Y)
    leverage = 1 / len(X) + (solved * X).sum(dim=1, keepdim=True)
    return accuracy(Y - residual / (1 - leverage), labels)


@torch.no_grad()
def accuracy_matrix(networks: Sequence[Model], tests: Sequence[Labelled]) -> Tensor:
    """What `forgetting.forgetting_measure` turns into FM (Eq. 11). -> [T, T].

    Row k, column t is the accuracy of network t on the test images of step k. It is NaN for t < k.
    """
    matrix = torch.full((len(tests), len(tests)), torch.nan, dtype=torch.float64)
    for k, (x, labels) in enumerate(tests):
        for t in range(k, len(networks)):
            logits = torch.cat([networks[t](batch) for batch in x.split(256)])
            matrix[k, t] = accuracy(logits, labels)
    return matrix


@torch.no_grad()
def masked_log_odds(
    network: Model, probes: Labelled, baseline: Tensor, patches: Sequence[interactions.Patch]
) -> Tensor:
    """f(x_S) of Eq. 1, for each probe x and each subset S of the patches. -> [probes, 2**n]."""
    variables = interactions.patch_variables(patches, *baseline.shape[-2:]).to(baseline.device)
    subsets = torch.arange(2 ** len(patches), device=baseline.device)
    values = []
    for x, label in zip(*probes, strict=True):
        logits = interactions.masked_outputs(network, x, baseline, variables, subsets)
        values.append(interactions.log_odds(logits, int(label)))
    return torch.stack(values)


def normalised_interactions(values: Tensor, normaliser: Tensor | None = None) -> Tensor:
    """Eq. 2 on f(x_S), divided by the normaliser of Appendix H. [probes, 2**n] -> the same.

    Give the `normaliser` if these are only some of the step's probes. If it is 0, all is NaN.
    """
    if normaliser is None:
        normaliser = interactions.normaliser(values)
    return interactions.harsanyi(values) / normaliser.where(normaliser > 0, torch.nan)


def parts_by_order(before: Tensor, after: Tensor) -> Tensor:
    """Eq. 4 on each interaction, and then the mean over each order's subsets.

    The parts are what is forgotten, preserved, and preserved by chance. [..., 2**n] -> [..., 3, n].
    """
    forget, preserve = forgetting.forgotten_and_preserved(before, after)
    chance = forgetting.preserved_by_chance(before, after)
    return forgetting.mean_by_order(torch.stack([forget, preserve, chance], dim=-2))


def figure_2(
    networks: Sequence[Model],
    probes: Sequence[Labelled],
    baseline: Tensor,
    patches: Sequence[interactions.Patch],
) -> Tensor:
    """Eq. 5: the three `parts_by_order`, as a mean over probes and pairs of steps. -> [3, n].

    It compares what network k has learned about the probes of step k with each later network t.
    """

    def effects(k: int, t: int) -> Tensor:
        return normalised_interactions(masked_log_odds(networks[t], probes[k], baseline, patches))

    pairs = {}
    for k in range(len(networks) - 1):
        before = effects(k, k)
        for t in range(k + 1, len(networks)):
            pairs[k, t] = parts_by_order(before, effects(k, t)).mean(dim=0)
    return forgetting.mean_over_steps(pairs)
