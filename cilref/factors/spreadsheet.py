"""A table of runs from a CSV file, as a program or a spreadsheet saved it."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path

from cilref.config import InputError
from cilref.data.sources import normal

_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "#div/0!", "#ref!", "#value!", "#name?"}
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,2})?")
_Cells = dict[int, str]  # by line number
_Rows = dict[int, list[str]]


def read(
    path: Path, response: str, factors: Sequence[str]
) -> tuple[list[float], dict[str, list[str]]]:
    """The response as numbers, and each factor as its levels' names."""
    names = [_tidy(name) for name in (response, *factors)]
    if len(set(names)) < len(names):
        raise InputError("a column is named twice among --response and --factors")
    delimiter, columns = _columns(path, names)
    for name, cells in zip(names, columns, strict=True):
        for line, cell in cells.items():
            if cell.lower() in _MISSING:
                raise InputError(f"{path}, line {line}: the value of {name!r} is missing")
    named = zip(factors, columns[1:], strict=True)
    levels = {name: _levels(cells, f"{path}: {name!r}") for name, cells in named}
    return _numbers(columns[0], delimiter, f"{path}: {response!r}"), levels


def _columns(path: Path, names: list[str]) -> tuple[str, list[_Cells]]:
    """The header is the first row that has all the names, so titles may stand above it."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot read {path} ({error}): it must be a CSV file in UTF-8") from error
    nearest: list[str] = []
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            rows = {reader.line_num: [_tidy(cell) for cell in row] for row in reader}  # noqa: B035
        except csv.Error as error:
            raise InputError(f"{path}, line {reader.line_num}: {error}") from error
        for start, header in rows.items():
            nearest = max(nearest, header, key=lambda row: (len({*row} & {*names}), bool(row[1:])))
            if {*names} <= {*header}:
                body = {line: row for line, row in rows.items() if line > start and any(row)}
                return delimiter, _pick(header, body, names, path)
    missing = next(name for name in names if name not in nearest)
    raise InputError(f"{path} has no column {missing!r}. It has: {', '.join(nearest) or 'nothing'}")


def _pick(header: list[str], body: _Rows, names: list[str], path: Path) -> list[_Cells]:
    if twice := [name for name in names if header.count(name) > 1]:
        raise InputError(f"{path} has two columns called {twice[0]!r}")
    body = {line: row for line, row in body.items() if row != header}  # joined files repeat it
    if not body:
        raise InputError(f"{path} has no rows below its header")
    if long := [line for line, row in body.items() if any(row[len(header) :])]:
        raise InputError(f"{path}, line {long[0]}: there are more cells than the header has")
    places = [header.index(name) for name in names]
    return [{line: "".join(row[i : i + 1]) for line, row in body.items()} for i in places]


def _numbers(cells: _Cells, delimiter: str, where: str) -> list[float]:
    """A decimal comma is read as one unless it could as well be a thousands separator."""
    texts = {line: cell.replace("−", "-") for line, cell in cells.items()}
    commas = [text for text in texts.values() if "," in text]
    thousands = all(re.fullmatch(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}", text) for text in commas)
    if not any("." in text for text in texts.values()) and (delimiter == ";" or not thousands):
        texts = {line: text.replace(",", ".") for line, text in texts.items()}
    for line, text in texts.items():
        if not _NUMBER.fullmatch(text):
            raise InputError(
                f"{where} is {cells[line]!r} on line {line}. Save plain numbers such as 1234.5, "
                "without units or thousands separators"
            )
    return [float(text) for text in texts.values()]


def _levels(cells: _Cells, where: str) -> list[str]:
    """Two spellings of what may be one level are refused, since either guess changes the fit."""
    spelled: dict[str | float, str] = {}
    for line, cell in cells.items():
        key = float(cell) if _NUMBER.fullmatch(cell) else cell.casefold()
        if (first := spelled.setdefault(key, cell)) != cell:
            raise InputError(
                f"{where} has both {first!r} and, on line {line}, {cell!r}: use one spelling"
            )
    return list(cells.values())


def _tidy(text: str) -> str:
    return " ".join(normal(text).split())
