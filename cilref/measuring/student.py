"""Student's t, for 95% intervals over probes and over seeds. No torch here."""

import math
from functools import cache

import numpy as np


@cache
def student(degrees: int) -> float:
    """The t that |T| passes with probability 0.05. With T = √ν tan θ, θ has density ∝ cos^(ν−1)."""
    theta = np.linspace(0, math.pi / 2, 200_001)
    density = np.cos(theta).clip(min=0) ** (degrees - 1)
    mass = np.cumsum((density[:-1] + density[1:]) / 2)
    return math.sqrt(degrees) * math.tan(theta[1:][np.searchsorted(mass, 0.95 * mass[-1])])
