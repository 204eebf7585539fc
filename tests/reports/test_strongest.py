"""`draw_interactions` shows the strongest interactions, each on its own patches."""

import pytest
import torch
from PIL import Image

import cilref

strongest = pytest.importorskip("cilref.reports.strongest")


def test_panels_are_in_order_of_strength_with_their_patches_lit(monkeypatch):
    panels = []
    monkeypatch.setattr(strongest, "show_patches", lambda axes, *panel: panels.append(panel))
    effects = torch.tensor([9, 0.5, 1, -2])
    cilref.draw_interactions(Image.new("L", (16, 8), 200), effects, "a.png", [[0, 1], 63])
    assert [title for *_, title in panels[1:]] == ["I(AB) = -2", "I(B) = +1", "I(A) = +0.5"]
    lit = [torch.tensor(image[..., 0] == 200).nonzero().tolist() for image, *_ in panels[2:]]
    assert lit == [[[7, 14], [7, 15]], [[0, 0], [0, 1], [0, 2], [0, 3]]]


@pytest.mark.parametrize(
    ("photo", "cause"), [(torch.zeros(3, 8, 8), "PIL image"), (Image.new("L", (8, 8)), "4096")]
)
def test_bad_arguments_are_named(photo, cause):
    with pytest.raises(cilref.config.InputError, match=cause):
        cilref.draw_interactions(photo, torch.zeros(512), "a.png")
