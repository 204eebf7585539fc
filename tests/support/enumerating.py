"""The definition of f(x_S), and models to hold the fast paths to it."""

import torch
from torch import nn
from torch.testing import assert_close

import cilref
from cilref.enumeration import sharing
from cilref.interactions import harsanyi_literal, log_odds, orders, patch_variables, subset_sums
from cilref.networks import Network, linear, resnet

PATCHES = [9, 30, 27, 54]


def settled(model, size=32):
    """With BatchNorm statistics and scales that are not the identity."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d) and module.affine:
            nn.init.uniform_(module.weight, 0.5, 1.5)
            nn.init.normal_(module.bias, std=0.2)
    torch.optim.swa_utils.update_bn([torch.randn(4, 3, size, size)], model)
    return model.eval()


def classifier(name, size=32):
    backbone, width = resnet(name, size)
    return settled(Network([backbone], linear(width, 10)), size)


@torch.no_grad()
def definition(model, x, baseline, patches, label=1):
    height, width = x.shape[1:]
    values = []
    for S in range(2 ** len(patches)):
        masked = x.clone()
        for i, cell in enumerate(patches):
            row, column = divmod(cell, 8)
            rows = slice(row * height // 8, (row + 1) * height // 8)
            columns = slice(column * width // 8, (column + 1) * width // 8)
            if not S >> i & 1:
                masked[:, rows, columns] = baseline[:, rows, columns]
        values.append(log_odds(model(masked[None])[0], label))
    return harsanyi_literal(torch.stack(values))


def check(model, size=(32, 32), patches=PATCHES, batch=4, limit=2**26, max_order=None):
    """Both the public call, and the sharing path with no check to fall back on."""
    model, (x, baseline) = model.double().eval(), torch.randn(2, 3, *size).double()
    expected, n = definition(model, x, baseline, patches), len(patches)
    low = orders(expected) <= (max_order or n)
    found = cilref.extract_interactions(model, x, 1, patches, baseline, max_order)
    assert_close(found, expected.where(low, torch.nan), atol=1e-9, rtol=0, equal_nan=True)
    if batch:
        game = x, baseline, patch_variables(patches, *size), n, low.nonzero()[:, 0]
        with torch.no_grad():
            logits = torch.cat(list(sharing.outputs(model, *game, min(batch, 2**n), limit)))
        assert_close(log_odds(logits, 1), subset_sums(expected)[low], atol=1e-9, rtol=0)


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.conv, self.head = function, nn.Conv2d(3, 4, 3), nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.function(self.conv(x)).mean((2, 3)))
