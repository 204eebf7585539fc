"""Sections 3.1–3.2 and Appendix E: what is forgotten, preserved and learned.

Eq. 4–6, 11, 21 and 22. Interactions are signed, and already divided by the normaliser of
Appendix H. Step k is where an image's class was learned, and t is the step of a later network.
"""

from collections.abc import Mapping
from math import comb

import torch
import torch.nn.functional as F
from torch import Tensor

from cilref.interactions import orders


def forgotten_and_preserved(before: Tensor, after: Tensor) -> tuple[Tensor, Tensor]:
    """Eq. 4: split the strength |I_k(S)| into what f_t has forgotten and what it has preserved.

    preserve = Γ · min(|I_k|, |I_t|), where Γ = 1 if the two have the same sign, else 0;
    forget = |I_k| − preserve. Signed I_k and I_t, of any one shape -> (forget, preserve).
    """
    # This corrects the paper, whose Γ tests the product of two strengths, which is never negative.
    # Its text and its Eq. 21 compare the signs of the interactions, and so do we.
    gamma = before.sign() * after.sign() > 0
    preserve = gamma * torch.minimum(before.abs(), after.abs())
    return before.abs() - preserve, preserve


def preserved_by_chance(before: Tensor, after: Tensor) -> Tensor:
    """What Eq. 4 would call preserved if f_t's signs were coin flips: ½ · min(|I_k|, |I_t|).

    It is not in the paper. Only what is preserved beyond it shows that anything was kept.
    """
    return torch.minimum(before.abs(), after.abs()) / 2


def mean_by_order(values: Tensor) -> Tensor:
    """E_{S ⊆ N, |S| = m} for each order m = 1..n. [..., 2**n] -> [..., n].

    I(∅) has order 0, and is left out. An order is NaN only if one of its own subsets is.
    """
    order = orders(values)
    n = int(order[-1])
    return torch.stack([values[..., order == m].mean(dim=-1) for m in range(1, n + 1)], dim=-1)


def mean_over_steps(pairs: Mapping[tuple[int, int], Tensor]) -> Tensor:
    """Eq. 5: the mean over t = 2..T of the mean over k = 1..t−1.

    pairs[k, t] is E_x E_{|S| = m} of a part of Eq. 4. {(k, t): [..., n]} -> [..., n].
    """
    means = [
        torch.stack([value for (_, later), value in pairs.items() if later == t]).mean(dim=0)
        for t in sorted({t for _, t in pairs})
    ]
    # This corrects the paper, which divides these T − 1 terms by T − 2.
    return torch.stack(means).mean(dim=0)


def delta_forget(base: Tensor, cil: Tensor) -> Tensor:
    """Eq. 6: ΔI_forget = I_forget,base − I_forget,CIL. Positive: the CIL model forgets less."""
    return base - cil


def strength(effects: Tensor) -> Tensor:
    """Figure 5: the strength of each order, E_{|S| = m} |I(S)|. [..., 2**n] -> [..., n]."""
    # The paper's formula has no absolute value, but it calls the result a strength.
    return mean_by_order(effects.abs())


def totals(means: Tensor, n: int | None = None) -> Tensor:
    """From a mean per subset to the sum over all C(n, m) subsets of order m. [..., m] -> the same.

    Give `n`, the number of variables, if `means` stops at a lower order than n.
    """
    highest = means.shape[-1]
    return means * means.new_tensor([comb(n or highest, m) for m in range(1, highest + 1)])


def shares(forget: Tensor, preserve: Tensor) -> tuple[Tensor, Tensor]:
    """Each part of Eq. 4 as a share of the strength |I_k|, their sum. NaN where the sum is 0."""
    return forget / (forget + preserve), preserve / (forget + preserve)


def forgetting_measure(accuracy: Tensor) -> Tensor:
    """Eq. 11: FM = E_{k = 1..T−1} [max_{i = k..T−1} Acc(k, i) − Acc(k, T)].

    accuracy[k, i] is that of network i on the classes of step k; entries with i < k are ignored.
    [T, T] -> scalar, NaN for a single step.
    """
    best, final = best_and_final(accuracy)
    return best - final


def best_and_final(accuracy: Tensor) -> Tensor:
    """The two terms of Eq. 11: E_k max_{i = k..T−1} Acc(k, i), and E_k Acc(k, T). [T, T] -> [2]."""
    if len(accuracy) == 1:
        return accuracy.new_full((2,), torch.nan, dtype=torch.float64)
    best = torch.stack([accuracy[k, k:-1].max() for k in range(len(accuracy) - 1)])
    return torch.stack([best.mean(), accuracy[:-1, -1].mean()])


def delta_fm(base: Tensor, penalised: Tensor) -> Tensor:
    """Tables 1 and 2: ΔFM = FM_penalised − FM_base. Positive: the penalised model forgets more."""
    return penalised - base


def delta_fm_ceiling(base: Tensor) -> Tensor:
    """The largest ΔFM that a baseline leaves room for, since no FM can pass 1."""
    return delta_fm(base, torch.ones_like(base))


def extended_head(weight: Tensor, bias: Tensor, means: Tensor) -> tuple[Tensor, Tensor]:
    """Eq. 21 reads f_{t−1} on classes that it has no output for, so its head gets a row for each.

    A new row points along its class's mean feature, with the old rows' mean norm and mean bias.
    weight: [K, D]; bias: [K]; means: [C − K, D] -> [C, D] and [C].
    """
    rows = weight.norm(dim=1).mean() * F.normalize(means, dim=1)
    return torch.cat([weight, rows]), torch.cat([bias, bias.mean().expand(len(means))])


def newly_learned(previous: Tensor, current: Tensor) -> Tensor:
    """Eq. 21: I_new = |I_t| − Γ · min(|I_t|, |I_{t−1}|), which is Eq. 4 run backwards in time.

    Signed I_{t−1} and I_t on an image of step t, of any one shape -> the same.
    """
    return forgotten_and_preserved(current, previous)[0]


def mean_learned(steps: Tensor) -> Tensor:
    """Eq. 22: I_learn is the mean over t = 2..T of E_x E_{|S| = m} I_new. [T − 1, n] -> [n]."""
    return steps.mean(dim=0)


def delta_learn(base: Tensor, cil: Tensor) -> Tensor:
    """Eq. 22: ΔI_learn = I_learn,CIL − I_learn,base. Positive: the CIL model learns more."""
    return cil - base
