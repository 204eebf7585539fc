"""A probe image in the terminal: two pixels to a character, with its patches lettered."""

from itertools import product

import numpy as np
from PIL import Image
from rich.color import Color
from rich.style import Style
from rich.text import Text


def portrait(
    image: np.ndarray, patches: dict[str, int], lit: str = "", masked: str = "", cell: int = 4
) -> Text:
    """A lit patch reads [A] and keeps its brightness. A masked one is grey, in lower case.

    `cell` is the width of a grid cell in characters, and is even.
    """
    side = 8 * cell
    resized = Image.fromarray(image).resize((side, side), Image.Resampling.BOX)
    pixels = np.array(resized, dtype=float)
    shown, labels = pixels * (0.4 if lit else 0.75), {}
    for letter, number in ((name, int(c)) for name in patches for c in np.ravel(patches[name])):
        top, left = (cell * place for place in divmod(number, 8))
        square = np.s_[top : top + cell, left : left + cell]
        dimmed = 0.6 if lit and letter not in lit else 1
        shown[square] = 110 if letter in masked else pixels[square] * dimmed
        name = letter.lower() if letter in masked else letter
        style = "bold black on #ffd75f" if letter in lit else "bold white on black"
        if letter in lit:
            name = f"[{name}]" if cell > 2 else f"{name}*"
        for offset, character in enumerate(name):
            labels[top, left + offset] = character, style
    lines = [Text() for _ in range(side // 2)]
    for y, x in product(range(0, side, 2), range(side)):
        upper, lower = Color.from_rgb(*shown[y, x]), Color.from_rgb(*shown[y + 1, x])
        lines[y // 2].append(*labels.get((y, x), ("▀", Style(color=upper, bgcolor=lower))))
    return Text("\n", no_wrap=True, overflow="crop").join(lines)
