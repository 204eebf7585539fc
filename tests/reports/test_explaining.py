"""One image's interactions: the `explain` command, its drawings, and `draw_interactions`."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from rich.console import Console

import cilref
from cilref.config import InputError
from cilref.reports.explaining import Explanation
from cilref.reports.portrait import GREY, Term, portrait, term_bars
from cilref.runs.store import Run


def planted(offset, alone, together):
    """Class 0's logit is an offset, plus so much for seeing A, plus so much for seeing B and C."""

    def network(x, classes):
        a, b, c = x[:, 0, 0, 1:4].T
        logits = torch.full((len(x), classes), -99.0)
        logits[:, 0], logits[:, 1] = offset + alone * a + together * b * c, 0
        return logits

    return network


def tracked(**settings):
    x, y = torch.ones(4, 1, 8, 8), torch.arange(4)
    settings |= {"patches": [[0, 1], 2, 3], "baseline": torch.zeros(1, 8, 8), "classes": [*"abcd"]}
    with cilref.Tracker("run", probes=2, **settings) as tracker:
        tracker.add(lambda x: planted(0.5, 1, 2)(x, 2), (x[:2], y[:2]))
        tracker.add(lambda x: planted(-4, 0.25, 0.75)(x, 4), (x, y))
    return Run(Path("run"))


def values(terms):
    return {term.name: pytest.approx(term.values, abs=1e-6) for term in terms}


def test_the_terms_are_the_planted_ones():
    found = Explanation(tracked(), None, None)
    terms = found.terms(found.subset(None), count=1)
    expected = {
        "rest of photo": [0.5, -4],
        "I(BC)": [2, 0.75],
        "all others": [1, 0.25],
        "= f(x)": [3.5, -3],
    }
    assert values(terms) == expected
    assert found.verdict_lines(0b111) == ["After step 1: ✓ a 97%", "After step 2: ✗ b 95%, a 5%"]
    only_a = {"rest of photo": [0.5, -4], "I(A)": [1, 0.25], "= f(x_S)": [1.5, -3.75]}
    assert values(found.terms(found.subset("a"), count=5)) == only_a


def test_a_caption_has_the_numbers_of_its_bar():
    found = Explanation(tracked(), None, None)
    raw = found.terms(0b111, count=2)[1]
    assert raw.meaning.endswith("It went from +2.00 to +0.75.")
    _, together, alone, *_ = found.terms(0b111, count=2, normalised=True)
    assert together.values == pytest.approx([2 / 3, 0.75])  # the normalisers are 3 and 1
    assert "from +0.67 to +0.75, so Eq. 4 calls 0% of it forgotten" in together.meaning
    assert "from +0.33 to +0.25, so Eq. 4 calls 25% of it forgotten" in alone.meaning
    assert "3.00 after step 1, and 1.00 after step 2" in found.unit()


def test_the_picture_is_what_the_network_sees(train):
    train("run", "--other-cells", "masked", "--variables", 1, "--probes", 1)
    found = Explanation(Run(Path("run")), None, None)
    row, column = divmod(found.patches["A"], 8)
    shown = np.argwhere((found.image != GREY).any(axis=2))
    assert {(y // 2, x // 2) for y, x in shown} == {(row, column)}
    assert found.terms(1, count=1)[0].name == "blank image"


def test_orders_that_were_not_measured_are_shown_as_such():
    found = Explanation(tracked(max_order=1), None, None)
    assert values(found.terms(0b111, count=5))["unmeasured"] == [2, 0.75]
    assert found.terms(0b110, count=5)[-1].values == [None, None]
    assert "not measured" in found.verdict_lines(0b110)[0]
    assert found.report(0b111).blocks[1].unmeasured == [2, 3]


def test_explain_prints_and_saves_the_sum_on_a_masked_image(cli, no_plots):
    tracked()
    assert "BC visible" in cli("explain", "run", "--steps", 1, 2, "--visible", "bc")
    table = json.loads(next(Path("run").glob("explain*.json")).read_text())["blocks"][0]
    later = {name: value for name, _, value in table["rows"]}
    assert later == pytest.approx(
        {"rest of photo": -4, "I(BC)": 0.75, "I(B)": 0, "I(C)": 0, "= f(x_S)": -3.25}
    )
    assert "1 to 2" in cli("explain", "run", "--probe", 9, code=2)
    assert "K < T" in cli("explain", "run", "--steps", 2, 1, code=2)
    assert "'Z' is not one" in cli("explain", "run", "--visible", "z", code=2)


def test_interactions_share_a_scale_that_a_large_offset_does_not_flatten():
    terms = [
        Term("offset", [90.0, 9.0], ""),
        Term("a", [4.0, 1.0], "", "A"),
        Term("b", [-2.0, 0.0], "", "B"),
        Term("sum", [92.0, 10.0], ""),
    ]
    _, *lines = term_bars(terms, ["f", "g"], width=41, digits=1).plain.split("\n")
    assert [line[13:].rstrip() for line in lines] == [
        " +90.0          +9.0",
        "  +4.0   │━━━━  +1.0   │━",
        "  -2.0 ━━│      +0.0   │",
        " +92.0         +10.0",
    ]


@pytest.mark.parametrize(("shade", "ink"), [(230, 0), (20, 255)])
def test_a_patch_is_outlined_on_any_background(shade, ink):
    picture = portrait(np.full((32, 32, 3), shade, np.uint8), {"A": [0, 1], "B": 63}, masked="B")
    top, bottom, *_ = picture.plain.split("\n")
    assert (top[:9], bottom[:9]) == ("┌A─────┐▀", "└──────┘▀")
    corner, photo, last = (picture.get_style_at_offset(Console(), i) for i in (0, 8, -1))
    assert corner.color.triplet == (ink,) * 3 and photo.color.triplet == (shade,) * 3
    assert last.bgcolor.triplet == (GREY,) * 3


def test_the_png_has_the_measured_interactions_in_order_of_strength(monkeypatch):
    figures, panels = pytest.importorskip("cilref.reports.figures"), []
    monkeypatch.setattr(figures, "show_patches", lambda axes, *panel: panels.append(panel))
    effects = torch.tensor([9, 0.5, -1, math.nan])
    cilref.draw_interactions(Image.new("L", (16, 8), 200), effects, "a.png", [[0, 1], 63])
    assert [title for *_, title in panels[1:]] == ["I(B) = -1", "I(A) = +0.5"]
    lit = [torch.tensor(image[..., 0] == 200).nonzero().tolist() for image, *_ in panels[1:]]
    assert lit == [[[7, 14], [7, 15]], [[0, 0], [0, 1], [0, 2], [0, 3]]]
    with pytest.raises(InputError, match="PIL image"):
        cilref.draw_interactions(torch.zeros(3, 8, 8), effects, "a.png")
    with pytest.raises(InputError, match="4096"):
        cilref.draw_interactions(Image.new("L", (8, 8)), effects, "a.png")
