"""The backbones. Run as a program, this file checks their gradients: a fault there can crash."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_every_backbones_gradients_equal_those_in_float64():
    code = f"import runpy; runpy.run_path({__file__!r}, run_name='__main__')"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr.decode()
    assert b"width 4: 32" in done.stdout


def test_the_pool_is_the_mean_and_its_gradient_stays_channels_last():
    from cilref.networks import resnet

    x = torch.randn(2, 5, 3, 4).permute(0, 3, 1, 2).requires_grad_()
    y = resnet("resnet8")[0].pool(x)
    (gradient,) = torch.autograd.grad(y.sum(), x)
    torch.testing.assert_close(y, nn.AdaptiveAvgPool2d(1)(x).flatten(1))
    torch.testing.assert_close(gradient, torch.full_like(x, 1 / 15))
    assert gradient.is_contiguous(memory_format=torch.channels_last)


def convolution_errors(backbone, x):
    """Each convolution alone, on its real input. Through a ReLU, rounding could flip a gradient."""
    inputs = {}
    for conv in backbone.modules():
        if isinstance(conv, nn.Conv2d):
            conv.register_forward_pre_hook(lambda conv, args: inputs.update({conv: args[0]}))
    backbone(x).square().sum().backward()
    distinct = {(repr(conv), x.shape): (conv, x) for conv, x in inputs.items()}
    for conv, x in distinct.values():
        x = x.detach().requires_grad_()
        y = conv.forward(x)
        push = torch.randn_like(y)
        found = torch.autograd.grad(y, (x, conv.weight), push)
        exact = [t.detach().double().contiguous().requires_grad_() for t in (x, conv.weight)]
        y = torch.conv2d(*exact, None, conv.stride, conv.padding)
        for ours, expected in zip(found, torch.autograd.grad(y, exact, push.double()), strict=True):
            yield float((ours - expected).norm() / expected.norm())


if __name__ == "__main__":
    from cilref.config import BACKBONES
    from cilref.networks import resnet

    torch.manual_seed(0)
    BACKBONES["width 4"] = (1, 1, 1), 4  # AVX2 holds 8 channels, as AVX-512 holds 16
    for name, (_, width) in BACKBONES.items():
        cases = [(3, 16)] if width >= 64 else [(3, 33), (7, 16), (2, 72), (33, 32), (32, 32)]
        for batch, size in cases:
            backbone = resnet(name, size)[0].to(memory_format=torch.channels_last)
            x = torch.randn(batch, size, size, 3).permute(0, 3, 1, 2)
            assert max(convolution_errors(backbone, x)) < 1e-4, (name, batch, size)
            print(f"{name}: {batch}")
