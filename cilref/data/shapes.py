"""`shapes`: images drawn in code. A class is two parts, each a colour and a shape.

Every part belongs to many classes, so only the conjunction tells them apart. Position, size,
tint, background, noise and a grey third part vary from image to image.
"""

from collections.abc import Callable, Sequence
from itertools import combinations, product
from typing import Any

import numpy as np

from cilref.data.sources import Items, Source

_COLOURS = {"red": (0.85, 0.25, 0.2), "green": (0.25, 0.75, 0.3), "blue": (0.25, 0.4, 0.9)}
_SHAPES: dict[str, Callable[[Any, Any], Any]] = {  # is the point (x, y) inside?
    "disc": lambda x, y: np.hypot(x, y) < 0.9,
    "ring": lambda x, y: abs(np.hypot(x, y) - 0.8) < 0.25,
    "cross": lambda x, y: (np.minimum(abs(x), abs(y)) < 0.3) & (np.maximum(abs(x), abs(y)) < 1.1),
    "bar": lambda x, y: (abs(x) < 1.2) & (abs(y) < 0.35),
    "wedge": lambda x, y: (y < 0.8) & (2 * abs(x) < y + 1.1),
}
_PAIRS = list(combinations(product(_COLOURS, _SHAPES), 2))[:100]
_GREY_DISC = (0.55, 0.55, 0.55), "disc"
_TRAINING = 500  # images of a class
_EACH = 600  # with its test images


class Shapes(Source):
    name = "shapes"
    classes = [" & ".join(" ".join(part) for part in pair) for pair in _PAIRS]  # noqa: RUF012

    def _list(self, name: str) -> Items:
        first = _EACH * self.classes.index(name)
        return range(first, first + _TRAINING), range(first + _TRAINING, first + _EACH)

    def read(self, items: Sequence[Any], size: int) -> np.ndarray:
        random = np.random.RandomState(items[0])  # its stream is the same in every NumPy
        pair = _PAIRS[items[0] // _EACH]
        y, x = (np.mgrid[:size, :size].astype(np.float32) + 0.5) / size

        def uniform(low: float, high: float, *channels: int) -> np.ndarray:
            return random.uniform(low, high, (len(items), 1, 1, *channels)).astype(np.float32)

        images = uniform(0.1, 0.4, 3) + uniform(-0.15, 0.15, 1) * x[..., None]
        parts = [_GREY_DISC, *((_COLOURS[name], shape) for name, shape in pair)]
        angle = uniform(0, 2 * np.pi)
        for place, (colour, shape) in enumerate(parts):
            turn = angle + place * 2 * np.pi / 3  # spaced round the centre, so that they all show
            distance = uniform(0.19, 0.26)
            radius = uniform(0.12, 0.17)
            across = x - 0.5 - distance * np.cos(turn)
            down = y - 0.5 - distance * np.sin(turn)
            inside = _SHAPES[shape](across / radius, down / radius)[..., None]
            tinted = uniform(-0.15, 0.15, 3) + np.array(colour, np.float32)
            images = np.where(inside, tinted, images)
        images += random.randint(-20, 21, images.shape, dtype=np.int8) / np.float32(255)
        return (images.clip(0, 1) * 255).astype(np.uint8)
