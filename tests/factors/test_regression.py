"""The regression analysis, against least squares by hand and against published values."""

import csv
import json
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT
from PIL import Image

pytest.importorskip("statsmodels")
SHARED = ROOT.parent / "shared/data"
NAMES = ["acc @1", "class", "données)"]


def table():
    """An unbalanced design with planted effects."""
    noise = np.random.RandomState(0)
    cells = [cell for cell in product("abc", ["=x", "y"]) for _ in range(noise.randint(3, 8))]
    return [[round("abc".index(a) + 5 * (b == "y") + noise.randn(), 4), a, b] for a, b in cells]


def write(rows, names=NAMES, **dialect):
    with open("t.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows([names, *rows])


@pytest.fixture
def factors(cli, no_plots):
    def run(*more, code=0, columns=NAMES[1:]):
        named = [word for name in columns for word in ("--factors", name)]
        flags = "--csv", "t.csv", "--response", NAMES[0], *named, "--out", "o"
        printed = cli("factors", *flags, *more, code=code)
        return printed if code else json.loads(Path("o/factors.json").read_text())

    return run


def test_against_least_squares_by_hand(factors):
    write(rows := table())
    found, y = factors("--within", "class"), np.array([row[0] for row in rows])
    X = np.array([[1, a == "b", a == "c", b == "y"] for _, a, b in rows], float)
    (beta, (rss,)), tss = np.linalg.lstsq(X, y)[:2], y.var() * len(y)
    ss = np.linalg.lstsq(X[:, [0, 3]], y)[1][0] - rss
    assert found["r2"] == pytest.approx(1 - rss / tss)
    assert [c["value"] for c in found["coefficients"]] == pytest.approx(beta)
    assert found["terms"]["class"]["partial_eta2"] == pytest.approx(ss / (ss + rss))
    assert found["terms"]["class"]["eta2"] == pytest.approx(ss / tss)
    V, pair = np.linalg.inv(X.T @ X) * rss / (len(y) - 4), found["gains"]["class"][2]
    assert (pair["level"], pair["over"]) == ("c", "b")
    assert pair["gain"] == pytest.approx(beta[2] - beta[1])
    assert pair["se"] == pytest.approx((V[1, 1] + V[2, 2] - 2 * V[1, 2]) ** 0.5)
    assert pair["p_bonferroni"] == pytest.approx(min(3 * pair["p"], 1))
    assert found["diagnostics"]["max_leverage"] == pytest.approx(
        np.diag(X @ np.linalg.pinv(X)).max()
    )
    means = [np.mean([row[0] for row in rows if row[1:] == ["a", b]]) for b in ("y", "=x")]
    assert found["within"]["class"]["a"]["gains"]["données)"][0]["gain"] == pytest.approx(
        means[0] - means[1]
    )


def test_gains_do_not_depend_on_the_reference_level(factors):
    write(table())
    first = {(g["level"], g["over"]): g["gain"] for g in factors()["gains"]["class"]}
    write([[y, a.replace("a", "z"), b] for y, a, b in table()])
    second = {(g["level"], g["over"]): g["gain"] for g in factors()["gains"]["class"]}
    assert second["c", "b"] == pytest.approx(first["c", "b"])
    assert second["z", "b"] == pytest.approx(-first["b", "a"])


def test_a_spreadsheets_file_gives_the_same_result(factors):
    write(table())
    clean = factors()
    rows = [[f" {y}".replace(".", ","), f"{a} ", b, ""] for y, a, b in table()]
    write([[], [*NAMES, "notes"], *rows, ["", "", "", ""]], ["\ufeffMy runs"], delimiter=";")
    assert factors() == clean


def test_headers_are_read_in_any_letter_case(factors):
    write(table())
    clean = factors()
    write(table(), [name.upper() for name in NAMES])
    assert factors() == clean
    write([["other", *row] for row in table()], ["Class", *NAMES])  # the exact one is meant
    assert factors() == clean
    assert "two columns called 'CLASS'" in factors(columns=["CLASS"], code=2)
    assert "no column 'kind'. It has: Class, acc @1" in factors(columns=["kind"], code=2)


def test_the_saved_gains_are_numbers_with_their_signs_and_stars(factors):
    write(rows := table())
    factors(columns=["données)"])
    (file,) = Path("o").glob("regression*.csv")
    saved = csv.DictReader(file.read_text("utf-8-sig").splitlines())
    gains = {(r["row"], r["column"]): r for r in saved if r["block"] == "Gains by données)"}
    x, y = (np.mean([row[0] for row in rows if row[2] == level]) for level in ("=x", "y"))
    assert float(gains["'=x", "y"]["value"]) == pytest.approx(x - y)
    assert float(gains["y", "'=x"]["value"]) == pytest.approx(y - x)
    assert gains["'=x", "y"]["note"] == "*" and gains["y", "y"]["value"] == ""


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            lambda rows: [*rows[:2], ["", "a", "y"], *rows],
            "line 4: the value of 'acc @1' is missing",
        ),
        (lambda rows: [[1, "a"], *rows], "line 2: the value of 'données)' is missing"),
        (lambda rows: [["1,234", "a", "y"], *rows], "'1,234' on line 2"),
        (lambda rows: [[1, 5, "a", "y"], *rows], "line 2: there are more cells"),
        (lambda rows: [*rows, [1, "A", "y"]], "both 'a' and"),
        (lambda rows: [[y, a, "y"] for y, a, _ in rows], "'données)' has a single level"),
        (
            lambda rows: [[y, a, a == "b"] for y, a, _ in rows],
            "'données)' is collinear with 'class'",
        ),
        (lambda rows: [[1, a, b] for _, a, b in rows], "same value in every row"),
    ],
)
def test_faults_are_named(change, cause, factors):
    write(change(table()))
    assert cause in factors(code=2) and not Path("o").exists()


@pytest.mark.skipif(not SHARED.exists(), reason="needs the AdvisIL table")
def test_the_published_advisil_runs(factors):
    names = ["method", "dataset", "backbone"]
    with (SHARED / "advisil_runs.csv").open() as file:
        rows = [
            [r["acc@1"], *map(r.get, names), f"{r['B']}-{r['P']}"] for r in csv.DictReader(file)
        ]
    write(rows, [NAMES[0], *names, "scen"])
    found = factors(columns=[*names, "scen"])
    expected = json.loads((SHARED / "advisil_expected.json").read_text())["ref"]
    for key in ("n", "r2", "adj_r2", "aic", "rss", "df_resid", "diagnostics"):
        assert found[key] == pytest.approx(expected[key])
    for name, term in expected["terms"].items():
        alone = {f"single_{key}": value for key, value in found["screening"][name].items()}
        assert {key: (found["terms"][name] | alone)[key] for key in term} == pytest.approx(
            term, abs=0, rel=1e-6
        )
    for pair in found["gains"]["method"]:
        ours = [pair[key] for key in ("gain", "se", "p", "p_bonferroni")]
        theirs = expected["method_pairs"].pop(f"{pair['level']}-{pair['over']}")
        assert ours == pytest.approx(list(theirs.values()), abs=0, rel=1e-6)
    assert not expected["method_pairs"]


def test_a_dry_run_writes_nothing(cli):
    write(table())
    words = "factors", "--csv", "t.csv", "--response", NAMES[0], "--factors", *NAMES[1:]
    assert "ANOVA" in cli(*words, "--dry-run")
    assert list(Path().iterdir()) == [Path("t.csv")]


@pytest.mark.slow
def test_the_diagnostics_are_drawn(cli):
    pytest.importorskip("matplotlib")
    write(table())
    cli("factors", "--csv", "t.csv", "--response", NAMES[0], "--factors", *NAMES[1:])
    inked = np.asarray(Image.open("runs/diagnostics.png").convert("L")) < 128
    panels = [panel for half in np.array_split(inked, 2) for panel in np.array_split(half, 2, 1)]
    assert all(panel[80:-80, 120:-120].any() for panel in panels)  # within the axes
