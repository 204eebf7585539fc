"""Tables and charts that go into a paper."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from cilref.reports.latex import tabular
from cilref.reports.report import Chart, Table

TEXT = r"[a]_b & 5% $x^2$ \input{/x} #~<|>"
TABLE = Table("A\n\\end", ["model", "ΔFM"], [[TEXT, -0.5], ["*b", None]], errors=[[None, 0.25]] * 2)


def test_a_table_by_hand():
    assert tabular(TABLE).splitlines() == [
        r"% A \end",
        r"\begin{tabular}{lr}",
        r"\toprule",
        r"model & $\Delta$FM \\",
        r"\midrule",
        r"{[}a]\_b \& 5\% \$x\textasciicircum{}2\$ \textbackslash{}input\{/x\} "
        r"\#\textasciitilde{}$<$$|$$>$ & $-$0.50 $\pm$0.25 \\",
        r"{*}b & -- $\pm$0.25 \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_it_compiles():
    start = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    Path("a.tex").write_text(f"{start}\n{tabular(TABLE)}\\end{{document}}", "utf-8")
    done = subprocess.run(["pdflatex", "-halt-on-error", "a.tex"], capture_output=True, timeout=60)
    assert done.returncode == 0, done.stdout


def test_a_chart_is_a_vector_as_wide_as_a_column():
    figures = pytest.importorskip("cilref.reports.figures", exc_type=ImportError)
    figures.save_alone(Chart("A claim", {"$a": [1.0, 0.1]}, "strength"), Path("a.pdf"))
    figures.save_alone(Chart("Another", {"$a": [1.0, 0.1]}, "strength"), Path("b.pdf"))
    content = Path("a.pdf").read_bytes()
    assert content == Path("b.pdf").read_bytes() and b"/Subtype /Image" not in content
    assert re.search(rb"/MediaBox \[ 0 0 237.6 ", content)
