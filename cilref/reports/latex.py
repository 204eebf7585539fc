"""A report's tables in LaTeX. They are ASCII, and need only the booktabs package."""

import re
import textwrap
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from cilref.data.storage import replacing
from cilref.reports.blocks import Report, Table

_GREEK = (
    "αalpha βbeta γgamma δdelta εvarepsilon ζzeta ηeta θtheta ιiota κkappa λlambda μmu νnu ξxi πpi "
    "ρrho ςvarsigma σsigma τtau υupsilon φvarphi χchi ψpsi ωomega ΓGamma ΔDelta ΘTheta ΛLambda ΞXi "
    "ΠPi ΣSigma ΥUpsilon ΦPhi ΨPsi ΩOmega"
)  # fmt: skip
_SIGNS = "±pm ÷div ×times →to ←gets ∅emptyset ⊆subseteq ≥geq ≤leq ≈approx ≠neq ∞infty ✓surd ✗times"
_LETTERS = (
    "ßss øo ØO æae ÆAE œoe ŒOE łl ŁL ıi …dots \\textbackslash ~textasciitilde ^textasciicircum"
)
_ESCAPES = {  # in those three lists, a character is followed by the name of its command
    **{word[0]: f"$\\{word[1:]}$" for word in f"{_GREEK} {_SIGNS}".split()},
    **{word[0]: f"\\{word[1:]}{{}}" for word in _LETTERS.split()},
    **{sign: f"${sign}$" for sign in "<>|"},
    **{sign: "\\" + sign for sign in "&%$#_{}"},
    **{sign: f"{{{sign}}}" for sign in "[*`"},  # or \\ takes it for its own, and !` is ¡
    **{"−": "$-$", "²": "$^2$", "–": "--", "—": "---", "’": "'"},
}
_MARKS = "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327"
_ACCENTS = dict(zip(_MARKS, "`'^~=u.\"rHvc", strict=True))


def save(report: Report, folder: Path) -> None:
    """A file for each table."""
    for block, path in report.pieces(folder):
        if isinstance(block, Table):
            with replacing(path.with_suffix(".tex")) as stream:
                stream.write(f"% {report.context}\n{tabular(block)}".encode())


def tabular(table: Table) -> str:
    alignment = "".join("l" if table.is_text(j) else "r" for j in range(len(table.columns)))
    return "\n".join(
        [
            f"% {table.title}",
            rf"\begin{{tabular}}{{@{{}}{alignment}@{{}}}}",
            r"\toprule",
            _line(map(_heading, table.columns, alignment)),
            r"\midrule",
            *(_line(map(_cell, row)) for row in table.texts()),
            r"\bottomrule",
            "\\end{tabular}\n",
        ]
    )


def _line(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"


def _heading(text: str, side: str) -> str:
    """A long one takes several lines, so that it does not widen its column."""
    lines = textwrap.wrap(text, 10, break_long_words=False, break_on_hyphens=False)
    if len(lines) < 2:
        return _escaped(text)
    stacked = r"\\".join(map(_escaped, lines))
    return rf"\begin{{tabular}}[b]{{@{{}}{side}@{{}}}}{stacked}\end{{tabular}}"


def _cell(text: str) -> str:
    return _escaped(re.sub(r"^-(?=\d)", "−", text))


def _escaped(text: str) -> str:
    return "".join(map(_character, unicodedata.normalize("NFC", text)))


def _character(sign: str) -> str:
    if sign in _ESCAPES or sign.isascii():
        return _ESCAPES.get(sign, sign)
    letter, *marks = list(unicodedata.normalize("NFD", sign))
    if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{letter}}}"
    # XeLaTeX and LuaLaTeX set the character. pdfLaTeX has no font for it, and shows its number.
    return rf"\ifdefined\Umathcode\symbol{{{ord(sign)}}}\else[U+{ord(sign):04X}]\fi{{}}"
