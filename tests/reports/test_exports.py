"""A report as CSV and as LaTeX, and users' text in every output."""

import csv
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from rich.console import Console

from cilref.reports import latex
from cilref.reports.blocks import Chart, Report, Table
from cilref.reports.terminal import draw_report

TEXT = r"[a]_b & 5% $x^2$ \input{/x} #~<|>"
TABLE = Table("A\n\\end", ["model", "ΔFM"], [[TEXT, -0.5], ["*b", None]], errors=[[None, 0.25]] * 2)
NAMES = ["✓ α ≥ Ω", "猫", "caf\udce9", "\x1b[2J\x9b\r", "é ñ ç ß ø", "e\u0301 ą ð Ж 😀"]


def saved_rows(report):
    with report.save(Path())[1].open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_a_table_by_hand():
    assert latex.tabular(TABLE).splitlines() == [
        r"% A\n\end",
        r"\begin{tabular}{@{}lr@{}}",
        r"\toprule",
        r"model & $\Delta$FM \\",
        r"\midrule",
        r"{[}a]\_b \& 5\% \$x\textasciicircum{}2\$ \textbackslash{}input\{/x\} "
        r"\#\textasciitilde{}$<$$|$$>$ & $-$0.50 $\pm$0.25 \\",
        r"{*}b & -- $\pm$0.25 \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]


def test_any_text_is_spelled_in_ascii_latex():
    lines = latex.tabular(Table("", ["name"], [[name] for name in NAMES])).splitlines()
    assert all(line.isascii() and line.isprintable() for line in lines)
    assert lines[5:8] == [
        r"$\surd$ $\alpha$ $\geq$ $\Omega$ \\",
        r"\ifdefined\Umathcode\symbol{29483}\else[U+732B]\fi{} \\",
        r"caf\textbackslash{}xe9 \\",
    ]
    assert lines[9] == r"\'{e} \~{n} \c{c} \ss{} \o{} \\"


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_it_compiles():
    signs = [*map(chr, range(0x3D0)), *latex._ESCAPES]
    rows = [["".join(signs[i : i + 8])] for i in range(0, len(signs), 8)]
    tables = [TABLE, Table("", ["name"], [*([name] for name in NAMES), *rows])]
    start = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    Path("a.tex").write_text("\n".join([start, *map(latex.tabular, tables), r"\end{document}"]))
    done = subprocess.run(["pdflatex", "-halt-on-error", "a.tex"], capture_output=True, timeout=60)
    assert done.returncode == 0, done.stdout[-2000:]


def test_control_characters_and_undecodable_bytes_reach_no_output():
    text = "".join(NAMES)
    blocks = [Table(text, [text, "FM"], [[text, 1.0]]), Chart(text, {text: [1.0]}, "")]
    report = Report(text, text, text, "demo", blocks, [text], settings=text)
    console = Console(width=200, record=True)
    console.print(draw_report(report))
    shown = console.export_text()
    assert r"猫caf\xe9\x1b[2J\x9b\r" in shown and not re.search("[\x1b\x9b\r\udce9]", shown)
    assert r"猫caf\xe9\x1b[2J" in saved_rows(report)[0]["row"]
    assert Report.load(report.save(Path())[0]) == report


def test_a_matrix_keeps_its_numbers_in_the_csv():
    rows = [["a", None, -0.25], ["b", 0.25, None]]
    gains = Table("Gains", ["level", "a", "b"], rows, style=".3g", starred=[[0, 2]])
    assert gains.texts() == [["a", "–", "-0.25*"], ["b", "0.25", "–"]]
    found = saved_rows(Report("gains", "", "data", "", [gains]))
    assert [(r["row"], r["column"], r["value"], r["note"]) for r in found] == [
        ("a", "a", "", ""),
        ("a", "b", "-0.25", "*"),
        ("b", "a", "0.25", ""),
        ("b", "b", "", ""),
    ]


def test_exports_name_their_settings_and_other_settings_get_other_files():
    for epochs in (1, 40, 40):
        report = Report("table", "", "data", "demo", [TABLE], settings=f"--epochs {epochs}")
        assert f"--epochs {epochs}" in saved_rows(report)[0]["settings"]
        latex.save(report, Path())
    comments = sorted(file.read_text("utf-8").splitlines()[0] for file in Path().glob("*/*.tex"))
    assert comments == ["% data, demo scale, --epochs 1", "% data, demo scale, --epochs 40"]
    assert len(list(Path().glob("*.csv"))) == 2
