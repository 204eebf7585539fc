"""This name has moved."""

from functools import partial

import torch

from cilref.enumeration.calling import _Widening

Widening = partial(_Widening, torch.float32)
