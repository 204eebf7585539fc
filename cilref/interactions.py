"""Section 2 of the paper: a prediction is a sum of interactions (Eq. 1–3).

An input has n variables N = {0, …, n−1}. A subset S ⊆ N is an integer whose bit i says that
variable i is present, so a function of subsets is a tensor [..., 2**n]: entry 0 is the fully
masked input x_∅, and the last entry is x itself.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

GRID = 8  # an image is cut into GRID × GRID cells, numbered row by row
Patch = int | Sequence[int]  # a variable of an image: one cell, or several


def log_odds(logits: Tensor, label: int) -> Tensor:
    """Eq. 1: f(x) = log(p / (1 − p)), where p is the softmax probability of `label`.

    That is z_y − logsumexp(other z), which stays finite at any margin. [..., C] -> [...], float64.
    """
    classes = logits.shape[-1]
    if classes < 2:
        raise ValueError("log-odds need the logits of at least two classes")
    if not 0 <= label < classes:
        raise ValueError(f"label {label} is not one of the model's {classes} classes")
    others = torch.cat([logits[..., :label], logits[..., label + 1 :]], dim=-1)
    return as_float64(logits[..., label]) - as_float64(others).logsumexp(dim=-1)


def masked_outputs(
    model: Callable[[Tensor], Tensor],
    x: Tensor,
    baseline: Tensor,
    variables: Tensor,
    subsets: Tensor,
    batch: int = 64,
) -> Tensor:
    """model(x_S) for each subset S, which is all that Eq. 2 needs. -> [subsets, C].

    This plain loop is the definition. `enumeration/` gives the same values much faster.
    """
    outputs = []
    for some in subsets.split(batch):
        masked = mask(x, baseline, variables, some)
        outputs.append(model(masked).clone())  # a model may reuse its output's memory
    return torch.cat(outputs)


def harsanyi_literal(values: Tensor) -> Tensor:
    """Eq. 2 as printed: I(S) = Σ_{U ⊆ S} (−1)^(|S| − |U|) · f(x_U). 3**n terms in all.

    [..., 2**n] -> [..., 2**n], float64.
    """
    f = as_float64(values)
    subsets = torch.arange(f.shape[-1], device=f.device)
    order = orders(f)
    effects = torch.empty_like(f)
    for S in range(f.shape[-1]):
        # U & S clears the bits of U that S lacks. If that changes nothing, then U ⊆ S.
        U = subsets[(subsets & S) == subsets]
        effects[..., S] = ((-1) ** (order[S] - order[U]) * f[..., U]).sum(dim=-1)
    return effects


def harsanyi(values: Tensor) -> Tensor:
    """Eq. 2 as the Möbius transform: for each variable in turn, "with it" minus "without it".

    For two variables, I(AB) = (f(AB) − f(B)) − (f(A) − f(∅)). That takes n · 2**(n−1) subtractions
    in all. [..., 2**n] -> [..., 2**n], float64.
    """
    effects = as_float64(values).clone(memory_format=torch.contiguous_format)
    for i in range(_count_variables(values)):
        without_i, with_i = _split_by_variable(effects, i)
        with_i -= without_i
    return effects


def subset_sums(effects: Tensor) -> Tensor:
    """Eq. 3, Theorem 2: f(x_S) = Σ_{U ⊆ S} I(U). The inverse of Eq. 2.

    [..., 2**n] -> [..., 2**n], float64.
    """
    values = as_float64(effects).clone(memory_format=torch.contiguous_format)
    for i in range(_count_variables(effects)):
        without_i, with_i = _split_by_variable(values, i)
        with_i += without_i
    return values


def salient(effects: Tensor, share: float = 0.05) -> Tensor:
    """Theorem 1: Ω = {S : |I(S)| ≥ τ}, with τ = `share` of the strongest interaction.

    I(∅) = f(x_∅) is an offset, not an interaction, and is left out. [..., 2**n] -> bool, the same.
    """
    strength = effects.abs()
    strength[..., 0] = 0
    return (strength >= share * strength.amax(dim=-1, keepdim=True)) & (strength > 0)


def matching_error(effects: Tensor, kept: Tensor) -> Tensor:
    """The "≈" of Eq. 3: how far the interactions in `kept` are from matching every f(x_S).

    Σ_S |f(x_S) − f(x_∅) − Σ_{U ⊆ S, U kept} I(U)| / Σ_S |f(x_S) − f(x_∅)|, which is 0 for a perfect
    match, 1 if nothing is kept, and NaN for a constant f. [..., 2**n] twice -> [...].
    """
    effects = effects.clone()
    effects[..., 0] = 0
    missed = subset_sums(effects * ~kept)
    return missed.abs().sum(dim=-1) / subset_sums(effects).abs().sum(dim=-1)


def normaliser(values: Tensor) -> Tensor:
    """Appendix H: E_x |f(x) − f(x_∅)|. A network's interactions are divided by it.

    [images, 2**n] -> scalar. It reads only the first and the last entry of each row.
    """
    return (values[..., -1] - values[..., 0]).abs().mean()


def orders(values: Tensor) -> Tensor:
    """The order |S| of every subset that `values` covers. [..., 2**n] -> [2**n]."""
    order = torch.zeros(1, dtype=torch.long, device=values.device)
    for _ in range(_count_variables(values)):  # every subset so far, then each with one more
        order = torch.cat([order, order + 1])
    return order


def mask(x: Tensor, baseline: Tensor, variables: Tensor, subsets: Tensor) -> Tensor:
    """The masked inputs x_S: `baseline` in place of every variable that is not in S.

    `variables` broadcasts to x and holds, for each element, the bit 2**i of its variable, or 0 if
    it always stays visible. x, baseline: [...]; subsets: [B] -> [B, ...].
    """
    absent = ~subsets.view(-1, *[1] * x.dim())
    return torch.where(variables & absent != 0, baseline, x)


def cells(height: int, width: int) -> Tensor:
    """The grid cell of each pixel. Cell edges are ⌊j · side / 8⌋. -> [height, width]."""

    def along(side: int) -> Tensor:
        edges = torch.arange(1, GRID) * side // GRID
        return torch.bucketize(torch.arange(side), edges, right=True)

    return along(height)[:, None] * GRID + along(width)


def patch_variables(patches: Sequence[Patch], height: int, width: int) -> Tensor:
    """The `variables` of `mask`, where variable i is patches[i]: a cell, or several. -> [H, W]."""
    if min(height, width) < GRID:
        raise ValueError(f"an image of {height}×{width} pixels has no {GRID}×{GRID} grid")
    bits = [0] * GRID**2
    for i, patch in enumerate(patches):
        group = patch_cells(patch)
        for cell in group:
            if not 0 <= cell < GRID**2 or bits[cell]:
                fault = "is used twice" if 0 <= cell < GRID**2 else "is outside the grid"
                raise ValueError(
                    f"patches must be distinct cells in 0..{GRID**2 - 1}: cell {cell} {fault}"
                )
            bits[cell] = 2**i
    return torch.tensor(bits)[cells(height, width)]


def patch_cells(patch: Any) -> list[int]:
    """The cells of one patch, given as a whole number or as a list, set or array of them."""
    group = patch.tolist() if hasattr(patch, "tolist") else patch
    group = list(group) if isinstance(group, Iterable) else [group]
    if not group or not all(hasattr(cell, "__int__") and int(cell) == cell for cell in group):
        raise ValueError(f"a patch is a cell's number, or a list of one or more, not {patch!r}")
    return [int(cell) for cell in group]


def as_float64(x: Tensor) -> Tensor:
    """A float64 version of x. It moves to the CPU if x is on mps, which has no float64."""
    return (x.cpu() if x.is_mps else x).double()


def _split_by_variable(values: Tensor, i: int) -> tuple[Tensor, Tensor]:
    """Two views of `values`: at each subset S that lacks variable i, and at S ∪ {i}.

    As the index counts up, its bit i is 0 for 2**i entries, then 1 for the next 2**i, and so on.
    So a reshape pairs the subsets. For i = 1 it pairs 0, 1, 4, 5, … with 2, 3, 6, 7, …
    """
    pairs = values.view(-1, 2, 2**i)
    return pairs.select(1, 0), pairs.select(1, 1)


def _count_variables(values: Tensor) -> int:
    size = values.shape[-1]
    if size.bit_count() != 1:
        raise ValueError(f"the last dimension must hold 2**n subsets, not {size}")
    return size.bit_length() - 1
