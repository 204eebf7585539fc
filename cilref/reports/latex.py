"""A table as a LaTeX tabular. It needs only the booktabs package."""

import re

from cilref.reports.report import Table
from cilref.reports.terminal import table_texts

_MATHS = {
    **{"Δ": r"\Delta", "Σ": r"\Sigma", "η": r"\eta", "∅": r"\emptyset", "⊆": r"\subseteq"},
    **{"±": r"\pm", "÷": r"\div", "×": r"\times", "→": r"\to", "−": "-", "²": "^2"},
    **{sign: sign for sign in "<>|"},
}
_ESCAPES = {
    **{sign: f"${command}$" for sign, command in _MATHS.items()},
    **{sign: "\\" + sign for sign in "&%$#_{}"},
    **{sign: f"{{{sign}}}" for sign in "[*`"},  # or \\ takes it for its own, and !` is ¡
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"–": "--", "…": r"\dots{}"},
}


def tabular(table: Table) -> str:
    is_text = [any(isinstance(value, str) for value in c) for c in zip(*table.rows, strict=True)]

    def line(cells: list[str], numbers: bool) -> str:
        signed = (re.sub(r"^-(?=\d)", "−", cell) if numbers else cell for cell in cells)
        return " & ".join(map(_escaped, signed)) + r" \\"

    return "\n".join(
        [
            f"% {' '.join(table.title.split())}",
            rf"\begin{{tabular}}{{{''.join('l' if text else 'r' for text in is_text)}}}",
            r"\toprule",
            line(table.columns, numbers=False),
            r"\midrule",
            *(line(row, numbers=True) for row in table_texts(table)),
            r"\bottomrule",
            "\\end{tabular}\n",
        ]
    )


def _escaped(text: str) -> str:
    return "".join(_ESCAPES.get(sign, sign if sign.isprintable() else " ") for sign in text)
