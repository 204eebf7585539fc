"""Section 3.3: a loss that keeps a network from using interactions of some orders (Eq. 7–10).

Here the variables are all 64 cells of the grid, and m₁ ≤ m₂ are shares of them. The four equations
come first. `batchnorm.py` says how the masked images pass through BatchNorm.
"""

from math import comb, log

import torch
from torch import Tensor

from cilref.batchnorm import Model, Statistics, normalised_like
from cilref.interactions import GRID, cells


def output_change(
    model: Model, x: Tensor, baseline: Tensor, m1: float, m2: float, logits: Tensor | None = None
) -> Tensor:
    """Eq. 7, one draw an image: Δf = f(x_S₂) − f(x_S₁), with S₁ ⊆ S₂ and |S_i| = m_i · 64.

    `logits`, if given, is model(x). x: [B, C, H, W]; baseline: [C, H, W] -> [B, classes].
    """
    size1, size2 = _sizes(GRID**2, m1, m2)
    rank = _random_ranks(x)  # S_i is the size_i cells of lowest rank, so that S₁ ⊆ S₂

    def f(size: int) -> Tensor:
        masked = torch.where(rank < size, x, baseline)
        return _output(model, masked, size, logits)

    return f(size2) - f(size1)


def order_weights(n: int, m1: float, m2: float) -> Tensor:
    """Eq. 8, Theorem 3: E[Δf] = Σ_m w(m) · E_{|S| = m} I(S), with w(m) = C(m₂n, m) − C(m₁n, m).

    C(a, m) = 0 for m > a, which gives the paper's three cases. w(m) counts the subsets of order m
    that lie in S₂ but not in S₁, so any one interaction has the weight w(m) / C(n, m).
    -> w(0..n), float64.
    """
    size1, size2 = _sizes(n, m1, m2)
    weights = [float(comb(size2, m) - comb(size1, m)) for m in range(n + 1)]
    return torch.tensor(weights, dtype=torch.float64)


def interaction_loss(
    model: Model,
    x: Tensor,
    baseline: Tensor,
    m1: float,
    m2: float,
    *,
    logits: Tensor | None = None,
    statistics: Statistics | None = None,
) -> Tensor:
    """Eq. 9: L_inter = E_x [−Σ_c p_c log p_c], the entropy of p = softmax(Δf). -> scalar.

    Masked images are normalised by the BatchNorm statistics of x, so that Δf is a difference of one
    function. Pass `logits` = model(x), and the `statistics` noted in that pass, to save passes.
    """
    f = normalised_like(x, model, statistics or {})
    return entropy(output_change(f, x, baseline, m1, m2, logits))


def entropy(change: Tensor) -> Tensor:
    """The mean entropy of softmax(Δf). It is log C if Δf favours no class. [B, C] -> scalar."""
    log_p = change.log_softmax(dim=1)
    return -(log_p.exp() * log_p).sum(dim=1).mean()


@torch.no_grad()
def entropy_share(model: Model, x: Tensor, baseline: Tensor, m1: float, m2: float) -> float:
    """Did the penalty take hold? Eq. 9 for a model in eval mode, as a share of its maximum."""
    change = output_change(model, x, baseline, m1, m2)
    return float(entropy(change)) / log(change.shape[1])


def penalised_loss(classification: Tensor, interaction: Tensor, alpha: float) -> Tensor:
    """Eq. 10: L = L_classification − α · L_inter. Lowering it makes Δf say nothing of the class."""
    return classification - alpha * interaction


def _sizes(n: int, m1: float, m2: float) -> tuple[int, int]:
    if not 0 <= m1 <= m2 <= 1:
        raise ValueError(f"the penalty needs 0 ≤ m1 ≤ m2 ≤ 1, not m1 = {m1} and m2 = {m2}")
    return round(m1 * n), round(m2 * n)


def _random_ranks(x: Tensor) -> Tensor:
    """Shuffle each image's 64 cells, and give every pixel its cell's rank. -> [B, 1, H, W]."""
    rank = torch.rand(len(x), GRID**2, device=x.device).argsort(dim=1)
    cell = cells(*x.shape[-2:]).to(x.device, non_blocking=x.is_cuda)
    return rank[:, None, cell]


def _output(model: Model, masked: Tensor, visible: int, logits: Tensor | None) -> Tensor:
    """model(masked), with a shortcut when all the cells are visible, or none."""
    if visible == GRID**2 and logits is not None:
        return logits
    if visible == 0:
        # The images are now all equal, so one would do. But BatchNorm refuses a batch of one, and
        # two equal images have the same batch statistics as any number of them.
        return model(masked[:2].contiguous())[:1]
    return model(masked)
