"""One prediction in the terminal: its image, and its interactions adding up. No torch here."""

from collections.abc import Sequence
from itertools import accumulate, pairwise, product
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from rich.color import Color
from rich.style import Style
from rich.text import Text

_YELLOW, _GREY = np.array([255, 215, 95]), 120
_FOR, _AGAINST = "#3fa45b", "#d9574e"


class Term(NamedTuple):
    """A line of the sum that makes a prediction. Its values are log-odds, or None if unknown."""

    name: str
    values: list[float | None]  # under the earlier and the later network
    meaning: str
    letters: str = ""  # the patches of an interaction


def portrait(
    image: np.ndarray, patches: dict[str, Any], lit: str = "", masked: str = "", cell: int = 4
) -> Text:
    """Two pixels to a character. A lit patch is yellow and reads [A], and a masked one is grey.

    `cell` is the width of a grid cell in characters, and is even.
    """
    side = 8 * cell
    labels: dict[tuple[int, int], str] = {}
    pixels = np.array(Image.fromarray(image).resize((side, side), Image.Resampling.BICUBIC))
    for letter, number in ((name, int(c)) for name in patches for c in np.ravel(patches[name])):
        top, left = (cell * place for place in divmod(number, 8))
        square, name = pixels[top : top + cell, left : left + cell], letter
        if letter in masked:
            square[:] = _GREY
        elif letter in lit:
            square[:] = (square + _YELLOW) // 2
            name = f"[{letter}]" if cell > 2 else f"{letter}*"
        labels |= {(top, left + i): character for i, character in enumerate(name)}
    lines = [Text() for _ in range(side // 2)]
    for y, x in product(range(0, side, 2), range(side)):
        upper, lower = Color.from_rgb(*pixels[y, x]), Color.from_rgb(*pixels[y + 1, x])
        if (y, x) in labels:
            ink = "#000000" if pixels[y, x].mean() > 128 else "#ffffff"
            lines[y // 2].append(labels[y, x], Style(color=ink, bgcolor=upper, bold=True))
        else:
            lines[y // 2].append("▀", Style(color=upper, bgcolor=lower))
    return Text("\n", no_wrap=True, overflow="crop").join(lines)


def waterfall(terms: Sequence[Term], heads: Sequence[str], width: int, chosen: int = -1) -> Text:
    """Each bar starts where the one above it ends. The last term is their sum, and starts at 0."""
    spans = []
    for network in range(len(heads)):
        *parts, total = (term.values[network] or 0 for term in terms)
        spans.append([*pairwise(accumulate(parts, initial=0)), (0, total)])
    ends = [end for column in spans for span in column for end in span]
    room = max((width - 10) // len(heads) - 8, 2)
    lines = [Text(" " * 10 + "".join(f"  {head}".ljust(room + 8) for head in heads), "bold")]
    for i, term in enumerate(terms):
        line = Text(term.name, "reverse" if i == chosen else "")
        line.truncate(10, overflow="ellipsis", pad=True)
        line = Text.assemble(line, style="bold" if term is terms[-1] else "")
        for value, column in zip(term.values, spans, strict=True):
            line += "      – " if value is None else f"{value:+z7.2f} "
            line += _floating_bar(*column[i], min(ends), max(ends), room)
        lines.append(line)
    return Text("\n", no_wrap=True, overflow="crop").join(lines)


def _floating_bar(start: float, end: float, low: float, high: float, room: int) -> Text:
    """`room` characters cover low..high, in halves. A bar is never too short to see."""
    halves = (2 * room - 1) / (high - low or 1)
    first, last, zero = (round((value - low) * halves) for value in (*sorted([start, end]), 0))
    filled = range(first, last + 1) if start != end else range(0)
    bar = Text()
    for i in range(room):
        block = " ▌▐█"[(2 * i in filled) + 2 * (2 * i + 1 in filled)]
        if block == " " and i == zero // 2:
            bar.append("│", "dim")
        else:
            bar.append(block, _FOR if end > start else _AGAINST)
    return bar
