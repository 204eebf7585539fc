"""Index tables for activation sharing: which row holds which position under which subset.

A position of a feature map that sees d variables takes 2**d values, whatever n is. So the maps of
all 2**n masked inputs fit in one table, with a row for each (position, state of what it sees).
Layouts depend only on the architecture and the variables, never on weights or pixels, so they
are cached. They are built on the CPU and then kept on the device that uses them.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_CACHED = 256  # entries for each function; a ResNet-34 needs about 30
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Layout:
    """`sees[p]` has the bits of the variables in the receptive field of position p (row-major)."""

    height: int
    width: int
    sees: tuple[int, ...]

    @cached_property
    def bits(self) -> Tensor:
        return torch.tensor(self.sees, device=_CPU)

    @cached_property
    def counts(self) -> Tensor:
        """The number of rows of each position."""
        return torch.tensor([2 ** bits.bit_count() for bits in self.sees], device=_CPU)

    @cached_property
    def starts(self) -> Tensor:
        """The first row of each position."""
        return self.counts.cumsum(0) - self.counts

    @cached_property
    def rows(self) -> int:
        return int(self.counts.sum())

    @cached_property
    def strides(self) -> Tensor:
        """How far a position's row moves when a variable is present. -> float [positions, n].

        It is 1, 2, 4… for the variables that the position sees, and 0 for the others.
        """
        seen = _digits(self.bits, max(self.sees).bit_length())
        return seen * 2 ** (seen.cumsum(dim=1) - 1)

    def find(self, positions: Tensor, subset: Tensor) -> Tensor:
        """The row that holds each position under its line's subset. [R, K], [R] -> [R, K]."""
        present = _digits(subset, self.strides.shape[1])
        moves = [(self.strides[column] * present).sum(dim=1) for column in positions.T]
        return self.starts[positions] + torch.stack(moves, dim=1).long()

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash(self.sees)


class Window(NamedTuple):
    """The geometry of a convolution or a pooling, each as (rows, columns)."""

    kernel: tuple[int, int]
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int] = (0, 0)
    dilation: tuple[int, int] = (1, 1)


class Bags(NamedTuple):
    """For each output row, the rows that it combines, as `embedding_bag` takes them."""

    indices: Tensor
    offsets: Tensor


class Phase(NamedTuple):
    """Taps of a kernel that read the same input rows."""

    taps: Tensor
    rows: Tensor | slice


class Band(NamedTuple):
    """Some lines of a convolution's output: the products to make, and those that each row sums.

    Products are numbered phase by phase, then row by row, then tap by tap. The band's rows of the
    addend, or one row for the bias, come after them, and every sum has one of those.
    """

    phases: list[Phase]
    addend: slice
    products: int
    bags: Bags


def of_input(variables: Tensor) -> Layout:
    """The layout of the masked inputs, in which a pixel sees only its own variable."""
    height, width = variables.shape
    return _layout(height, width, variables.flatten().tolist())


@lru_cache(_CACHED)
def full(height: int, width: int, size: int) -> Layout:
    """A row for each position under each of `size` subsets."""
    return _layout(height, width, [size - 1] * (height * width))


@lru_cache(_CACHED)
def slide(layout: Layout, window: Window) -> Layout:
    """The layout after a window: a position sees all that its taps see."""
    source, height, width = _sources(layout, window)
    bits = torch.zeros(height * width, dtype=torch.long, device=_CPU)
    for tap in source.T:
        bits |= layout.bits[tap].where(tap >= 0, 0)
    return _layout(height, width, bits.tolist())


@lru_cache(_CACHED)
def union(a: Layout, b: Layout) -> Layout:
    """The layout of a + b."""
    return _layout(a.height, a.width, (a.bits | b.bits).tolist())


@lru_cache(_CACHED)
def narrow(layout: Layout, size: int) -> Layout:
    """The layout for `size` consecutive subsets, in which only the lowest variables change."""
    return _layout(layout.height, layout.width, (bits & (size - 1) for bits in layout.sees))


@lru_cache(16)
def contents(layout: Layout, device: torch.device = _CPU) -> tuple[Tensor, Tensor]:
    """The position of each row, and the smallest subset that it stands for. -> [rows] twice."""
    position = torch.repeat_interleave(layout.counts)
    state = torch.arange(layout.rows, device=_CPU) - layout.starts[position]
    subset = torch.zeros_like(state)
    for i, stride in enumerate(layout.strides.T.long()):
        is_present = (state & stride[position]) != 0
        subset |= torch.where(is_present, 2**i, 0)
    return position.to(device), subset.to(device)


@lru_cache(_CACHED)
def rows_for(source: Layout, target: Layout, device: torch.device) -> Tensor:
    """For each row of `target`, the row of `source` that holds its value."""
    position, subset = contents(target)
    return source.find(position[:, None], subset)[:, 0].to(device)


def grid(layout: Layout, subsets: Tensor) -> Tensor:
    """The row of every position under each of these subsets, on their device. -> [positions, B]."""
    starts, strides = _on_device(layout, subsets.device)
    return starts[:, None] + (strides @ _digits(subsets, strides.shape[1]).T).long()


@lru_cache(_CACHED)
def pooling(layout: Layout, window: Window, device: torch.device) -> Bags:
    """The input rows under the window of each output row."""
    return _bags(_reads(layout, window), device)


@lru_cache(_CACHED)
def convolution(
    layout: Layout, window: Window, addend: Layout | None, by_line: bool, device: torch.device
) -> list[Band]:
    """One band for the whole map, or one for each line. Either way no product is made twice."""
    after = slide(layout, window)
    reads = _reads(layout, window)
    adds = rows_for(addend, after, _CPU) if addend else reads.new_zeros(after.rows)
    groups = _tap_groups(window, by_line)
    edges = after.starts[after.width :: after.width] if by_line else after.starts[:0]
    lines = zip(reads.tensor_split(edges), adds.tensor_split(edges), strict=True)
    return [_band(*line, groups, device) for line in lines]


def _tap_groups(window: Window, by_line: bool) -> list[Tensor]:
    """The kernel's taps, in groups that share no input rows with each other."""
    height, width = window.kernel
    down, across = window.stride
    apart = height if by_line else down
    taps = torch.arange(height * width, device=_CPU).view(height, width)
    return [taps[y::apart, x::across].flatten() for y in range(apart) for x in range(across)]


def _band(reads: Tensor, adds: Tensor, groups: list[Tensor], device: torch.device) -> Band:
    """`reads` has the input row under each (output row, tap), and `adds` each row's addend."""
    phases = []
    products = torch.full_like(reads, -1)  # the number of the product for each of `reads`
    made = 0
    for taps in groups:
        read = reads[:, taps]
        inside = read >= 0
        if not inside.any():
            continue
        is_used = read[inside].bincount() > 0
        rows = is_used.nonzero()[:, 0]
        place = (is_used.cumsum(0) - 1)[read]  # among `rows`
        number = made + place * len(taps) + torch.arange(len(taps), device=_CPU)
        products[:, taps] = number.where(inside, -1)
        phases.append(Phase(taps.to(device), _slice_if_unbroken(rows, device)))
        made += len(rows) * len(taps)
    addend = slice(int(adds.min()), int(adds.max()) + 1)
    sums = torch.cat([products, made + adds[:, None] - addend.start], dim=1)
    return Band(phases, addend, made + addend.stop - addend.start, _bags(sums, device))


def _slice_if_unbroken(rows: Tensor, device: torch.device) -> Tensor | slice:
    """A slice of a table needs no copy."""
    span = slice(int(rows[0]), int(rows[-1]) + 1)
    return span if span.stop - span.start == len(rows) else rows.to(device)


@lru_cache(_CACHED)
def _on_device(layout: Layout, device: torch.device) -> tuple[Tensor, Tensor]:
    return layout.starts.to(device), layout.strides.to(device)


def _digits(bits: Tensor, n: int) -> Tensor:
    """The lowest n bits, as floats for matrix products, which are exact this small. -> [R, n]."""
    shifted = bits[:, None] >> torch.arange(n, device=bits.device)
    return (shifted & 1).float()


def _layout(height: int, width: int, sees: Iterable[int]) -> Layout:
    return _interned(Layout(height, width, tuple(sees)))


@lru_cache(4 * _CACHED)
def _interned(layout: Layout) -> Layout:
    """Equal layouts become one object, which makes them quick to compare."""
    return layout


def _sources(layout: Layout, window: Window) -> tuple[Tensor, int, int]:
    """The input position under each (output position, tap), −1 in the padding; the output size."""
    numbers = torch.arange(1.0, len(layout.sees) + 1, dtype=torch.float64, device=_CPU)
    numbers = numbers.view(1, 1, layout.height, layout.width)
    source = F.unfold(numbers, window.kernel, window.dilation, window.padding, window.stride)
    reach = window.dilation[0] * (window.kernel[0] - 1) + 1
    height = (layout.height + 2 * window.padding[0] - reach) // window.stride[0] + 1
    return source[0].T.long() - 1, height, source.shape[-1] // height


def _reads(layout: Layout, window: Window) -> Tensor:
    """The input row under each (output row, tap), −1 in the padding."""
    position, subset = contents(slide(layout, window))
    taps = _sources(layout, window)[0][position]
    return layout.find(taps, subset).where(taps >= 0, -1)


def _bags(rows: Tensor, device: torch.device) -> Bags:
    """Each line of `rows` becomes a bag, without its −1s."""
    inside = rows >= 0
    counts = inside.count_nonzero(dim=1)
    offsets = counts.cumsum(0) - counts
    return Bags(rows[inside].int().to(device), offsets.int().to(device))
