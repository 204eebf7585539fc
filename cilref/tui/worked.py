"""Eq. 2 and Eq. 4, written out with one interaction's numbers. The package computes the results."""

from collections.abc import Callable
from itertools import combinations
from typing import Any

_MOST_PATCHES = 4  # beyond this order, Eq. 2 has too many terms to write out


def eq_2_in_symbols(letters: str) -> str:
    """Such as "I(BC) = f(BC) − f(B) − f(C) + f(∅)"."""
    return f"I({letters}) = " + _alternating_sum(letters, lambda U: f"f({U or '∅'})")


def eq_2_in_numbers(letters: str, f: Callable[[str], float], effect: float, style: str) -> str:
    """The line under `eq_2_in_symbols`. `f` gives the output when only some letters are visible."""
    terms = _alternating_sum(letters, lambda U: _operand(f(U), style))
    return f"{' ' * len(f'I({letters})')} = {terms} = {number(effect, style)}"


def by_letters(outputs: Any, subset: Callable[[str], int]) -> Callable[[str], float]:
    """The `f` of `eq_2_in_numbers`, from the outputs by subset."""
    return lambda letters: float(outputs[subset(letters)])


def eq_4(before: float, after: float, forgotten: float, preserved: float, style: str) -> str:
    strength = number(abs(before), style)
    kept = number(preserved, style)
    if before * after > 0:
        reason = f"min({strength}, {number(abs(after), style)}) = {kept}, since the signs agree"
    elif before * after < 0:
        reason = "0, since the sign has changed"
    else:
        reason = "0, since one of the two is 0"
    return f"preserved = {reason}\nforgotten = {strength} − {kept} = {number(forgotten, style)}"


def number(value: float, style: str) -> str:
    return format(float(value), "z" + style).replace("-", "−")


def _operand(value: float, style: str) -> str:
    text = number(value, style)
    return f"({text})" if text.startswith("−") else text


def _alternating_sum(letters: str, term: Callable[[str], str]) -> str:
    """The subsets come from the largest down, and each patch that is left out flips the sign."""
    text = term(letters)
    for missing in range(1, len(letters) + 1):
        if missing > 1 and len(letters) > _MOST_PATCHES:
            return f"{text} + … ({2 ** len(letters)} terms in all)"
        sign = "−" if missing % 2 else "+"
        for subset in combinations(letters, len(letters) - missing):
            text += f" {sign} {term(''.join(subset))}"
    return text
