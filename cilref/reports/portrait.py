"""A probe image in the terminal: two pixels to a character, with its patches lettered."""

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
    pixels = np.array(
        Image.fromarray(image).resize((side, side), Image.Resampling.BOX), dtype=float
    )
    shown, labels = pixels * (0.4 if lit else 0.75), {}
    for letter, number in patches.items():
        top, left = (cell * place for place in divmod(number, 8))
        square = np.s_[top : top + cell, left : left + cell]
        shown[square] = (
            110 if letter in masked else pixels[square] * (0.6 if lit and letter not in lit else 1)
        )
        name = letter.lower() if letter in masked else letter
        style = "bold black on #ffd75f" if letter in lit else "bold white on black"
        for offset, character in enumerate(
            (f"[{name}]" if cell > 2 else f"{name}*") if letter in lit else name
        ):
            labels[top, left + offset] = character, style
    text = Text(no_wrap=True, overflow="crop")
    for y in range(0, side, 2):
        for x in range(side):
            upper, lower = Color.from_rgb(*shown[y, x]), Color.from_rgb(*shown[y + 1, x])
            text.append(*labels.get((y, x), ("▀", Style(color=upper, bgcolor=lower))))
        text.append("\n" * (y + 2 < side))
    return text
