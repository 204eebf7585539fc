"""One prediction in the terminal: its image, and its interactions adding up. No torch here."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from rich.color import Color
from rich.style import Style
from rich.text import Text

from cilref.reports import colours
from cilref.reports.bars import Bar

GREY = 120  # stands for the mean image, which is what a masked cell shows
_LIT = "#ffd75f"
CHOSEN = f"bold #000000 on {_LIT}"  # the name of the interaction whose patches are lit
_THIN = "┌─┐│ │└─┘"  # an outline, row by row
_HEAVY = "┏━┓┃ ┃┗━┛"
_NAME_WIDTH = 13
_Place = tuple[int, int]  # the line and the column of a character


class Term(NamedTuple):
    """A line of the sum that makes a prediction."""

    name: str
    values: list[float | None]  # under the earlier and the later network; None is unknown
    meaning: str
    letters: str = ""  # the patches of an interaction


def portrait(
    image: np.ndarray, patches: dict[str, Any], lit: str = "", masked: str = "", cell: int = 4
) -> Text:
    """The image with its patches outlined. A lit one is heavy and yellow, and a masked one grey.

    `cell` is the width of a grid cell in characters, and is even.
    """
    side = 8 * cell
    pixels = np.array(Image.fromarray(image).resize((side, side), Image.Resampling.BICUBIC))
    marks = {}
    for letter, cells in patches.items():
        inside = pixels_of(cells, side, side)
        if letter in masked:
            pixels[inside] = GREY
        for (line, column), sign in _outline(inside[::2], letter, letter in lit):
            behind = pixels[2 * line : 2 * line + 2, column].mean(axis=0)
            marks[line, column] = Text(sign, _ink_on(behind, letter in lit))
    return half_blocks(pixels, marks)


def pixels_of(cells: Any, height: int, width: int) -> np.ndarray:
    """Which pixels of a picture lie in these cells of its 8×8 grid. -> bool [height, width]."""
    rows = 8 * np.arange(height) // height
    columns = 8 * np.arange(width) // width
    return np.isin(8 * rows[:, None] + columns, cells)


def half_blocks(pixels: np.ndarray, marks: dict[_Place, Text] | None = None) -> Text:
    """Two pixels to a character, except where one of the `marks` takes its place."""
    height, width, _ = pixels.shape
    lines = [Text() for _ in range(height // 2)]
    for line, column in product(range(height // 2), range(width)):
        if marks and (line, column) in marks:
            lines[line].append(marks[line, column])
        else:
            upper, lower = pixels[2 * line : 2 * line + 2, column]
            style = Style(color=Color.from_rgb(*upper), bgcolor=Color.from_rgb(*lower))
            lines[line].append("▀", style)
    return Text("\n", no_wrap=True, overflow="crop").join(lines)


def _outline(inside: np.ndarray, letter: str, lit: bool) -> Iterator[tuple[_Place, str]]:
    """The characters at the edge of a patch. Its letter stands beside each top left corner."""
    signs = _HEAVY if lit else _THIN
    padded = np.pad(inside, 1)
    corners = []
    for line, column in np.argwhere(inside).tolist():
        around = padded[line : line + 3, column : column + 3]
        row = _side(around[:, 1])
        place = _side(around[1])
        sign = signs[3 * row + place]
        if sign == signs[0]:
            corners.append((line, column + 1))
        if sign != " ":
            yield (line, column), sign
    for corner in corners:
        yield corner, letter


def _side(three: np.ndarray) -> int:
    """Of the middle one of three characters: 0 if the patch begins there, 2 if it ends, else 1."""
    if not three[0]:
        return 0
    return 1 if three[2] else 2


def _ink_on(colour: np.ndarray, lit: bool) -> Style:
    """One that shows on this colour. Yellow would not show on every one, so it darkens it."""
    if lit:
        return Style(color=_LIT, bgcolor=Color.from_rgb(*(colour // 3)), bold=True)
    brightness = colour @ [0.3, 0.6, 0.1]
    ink = "#000000" if brightness > 128 else "#ffffff"
    return Style(color=ink, bgcolor=Color.from_rgb(*colour), bold=True)


def term_bars(
    terms: Sequence[Term], heads: Sequence[str], width: int, chosen: int = -1, digits: int = 2
) -> Text:
    """A column for each network, on one scale. The last term is the sum of the others.

    Only single interactions get a bar, since I(∅) can be a hundred times as large.
    """
    effects = [value or 0 for term in terms if term.letters for value in term.values]
    scale = min([*effects, 0]), max([*effects, 0])
    number_width = 1 + max(len(signed(value, digits)) for term in terms for value in term.values)
    column_width = (width - _NAME_WIDTH) // len(heads)
    room = max(column_width - number_width - 2, 2)

    heading = "".join(f" {head}".ljust(column_width) for head in heads)
    lines = [Text(" " * _NAME_WIDTH + heading, "bold")]
    for i, term in enumerate(terms):
        name = Text(term.name, CHOSEN if i == chosen else "")
        name.truncate(_NAME_WIDTH, overflow="ellipsis", pad=True)
        line = Text.assemble(name, style="bold" if term is terms[-1] else "")
        for value in term.values:
            line += signed(value, digits).rjust(number_width) + " "
            if term.letters:
                line += Bar(value or 0, sign_colour(value or 0)).draw(scale, room)
            else:
                line += " " * (room + 1)
        lines.append(line)
    return Text("\n", no_wrap=True, overflow="crop").join(lines)


def signed(value: float | None, digits: int) -> str:
    return "–" if value is None else f"{value:+z.{digits}f}"


def sign_colour(effect: float) -> str:
    """What speaks against the image's class has the colour of lost accuracy."""
    return colours.FALL if effect < 0 else ""
