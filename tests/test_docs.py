"""The code in the docs runs, and what they point to exists."""

import re
import runpy
import shlex
import sys
from types import SimpleNamespace

import pytest
from conftest import ROOT
from PIL import Image
from torch import nn

from cilref.commands import grammar

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.S)


def test_the_lesson():
    (code,) = blocks(ROOT / "docs/lesson.md", "python")
    exec(code, {})  # its assertions are what the text says of the weights


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_lead_somewhere(page):
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        if command := re.search(r"run\.py ([^#&]*)", line):
            assert grammar.parser().parse_args(shlex.split(command[1])).command
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


class Pretrained(nn.Linear):
    """Stands in for the page's download."""

    config = SimpleNamespace(id2label=["one", "two"])

    @classmethod
    def from_pretrained(cls, name):
        return cls(3, 2)

    def forward(self, x):
        return SimpleNamespace(logits=super().forward(x[:, :, ::28, ::28].mean((2, 3))))


def test_the_library_examples(monkeypatch):
    pytest.importorskip("matplotlib")
    hub = SimpleNamespace(AutoModelForImageClassification=Pretrained)
    monkeypatch.setitem(sys.modules, "transformers", hub)
    Image.radial_gradient("L").resize((300, 200)).save("photo.jpg")
    scope = {}
    exec("\n".join(blocks(ROOT / "docs/library.md", "python")[-3:]), scope)
    assert scope["effects"].shape == (4096,) and scope["loss"].requires_grad
    assert abs(scope["found"][1:].sum()) == pytest.approx(1)
    with Image.open("strongest.png") as picture:
        assert picture.format == "PNG"


@pytest.mark.filterwarnings("error")
def test_the_loop_in_the_readme_forgets_and_runs_twice_without_a_warning():
    scope = {}
    for _ in range(2):
        exec(next(code for code in blocks(PAGES[0], "python") if "Tracker" in code), scope)
    found, x, y = scope["results"], scope["x"][scope["test"]], scope["y"][scope["test"]]
    assert found.accuracy[2][2] == (scope["model"](x).argmax(1) == y).sum().item() / len(y)
    assert found.fm > 0.3 and found.steps == [2, 2, 2] and len(found.forget) == 12


@pytest.fixture(scope="module")
def evidence():
    pytest.importorskip("matplotlib")
    return SimpleNamespace(**runpy.run_path(str(ROOT / "docs/evidence/page.py")))


def test_the_results_and_headlines_are_the_recorded_ones(evidence):
    found = dict(evidence.tables())
    for page in evidence.PAGES:
        text = page.read_text("utf-8")
        assert evidence.rebuilt(page, found) == text and "<!-- recorded: " in text


def test_recorded_runs_name_no_local_path():
    files = list((ROOT / "docs/evidence").rglob("*.json"))
    assert files and not [f for f in files if re.search(r'"(/|[A-Z]:\\)', f.read_text("utf-8"))]
