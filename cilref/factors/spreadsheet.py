"""A table of runs from a CSV file, as a program or a spreadsheet saved it.

pandas would need to be told the delimiter, the decimal mark and how many title rows to skip.
"""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path

from cilref.config import InputError
from cilref.data.text import normal

_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "#div/0!", "#ref!", "#value!", "#name?"}
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,2})?")
_Cells = dict[int, str]  # by line number
_Rows = dict[int, list[str]]  # likewise


def read(
    path: Path, response: str, factors: Sequence[str]
) -> tuple[list[float], dict[str, list[str]]]:
    """The response as numbers, and each factor as its levels' names."""
    names = [_tidy(name) for name in (response, *factors)]
    delimiter, header, body = _table(path, names)
    places = [_place(name, header, path) for name in names]
    if len(set(places)) < len(places):
        raise InputError("a column is named twice among --response and --factors")
    if not body:
        raise InputError(f"{path} has no rows below its header")
    for line, row in body.items():
        if any(row[len(header) :]):
            raise InputError(f"{path}, line {line}: there are more cells than the header has")
    columns = [_column(body, i, name, path) for i, name in zip(places, names, strict=True)]
    named = zip(factors, columns[1:], strict=True)
    levels = {name: _levels(cells, f"{path}: {name!r}") for name, cells in named}
    return _numbers(columns[0], delimiter, f"{path}: {response!r}"), levels


def _table(path: Path, names: list[str]) -> tuple[str, list[str], _Rows]:
    """The delimiter, the header and the rows below it.

    The header is the first row that has the most of the names, so titles may stand above it.
    """
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot read {path} ({error}): it must be a CSV file in UTF-8") from error
    tables = {delimiter: _rows(text, delimiter, path) for delimiter in ",;\t|"}
    wanted = {name.casefold() for name in names}

    def likeness_to_a_header(place: tuple[str, int]) -> tuple[int, bool]:
        delimiter, line = place
        row = tables[delimiter][line]
        return len(wanted & {cell.casefold() for cell in row}), len(row) > 1

    places = [(delimiter, line) for delimiter, rows in tables.items() for line in rows]
    delimiter, start = max(places, key=likeness_to_a_header)
    header = tables[delimiter][start]
    below = {line: row for line, row in tables[delimiter].items() if line > start and any(row)}
    # Files that were joined end to end repeat the header.
    return delimiter, header, {line: row for line, row in below.items() if row != header}


def _rows(text: str, delimiter: str, path: Path) -> _Rows:
    reader = csv.reader(io.StringIO(text or " "), delimiter=delimiter, skipinitialspace=True)
    rows = {}
    try:
        for row in reader:
            rows[reader.line_num] = [_tidy(cell) for cell in row]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}") from error
    return rows


def _column(body: _Rows, place: int, name: str, path: Path) -> _Cells:
    for line, row in body.items():
        if place >= len(row) or row[place].lower() in _MISSING:
            raise InputError(f"{path}, line {line}: the value of {name!r} is missing")
    return {line: row[place] for line, row in body.items()}


def _place(name: str, header: list[str], path: Path) -> int:
    """Letter case counts only where it tells two columns apart."""
    exact = [i for i, cell in enumerate(header) if cell == name]
    places = exact or [i for i, cell in enumerate(header) if cell.casefold() == name.casefold()]
    if not places:
        raise InputError(f"{path} has no column {name!r}. It has: {', '.join(header) or 'nothing'}")
    if len(places) > 1:
        raise InputError(f"{path} has two columns called {name!r}")
    return places[0]


def _numbers(cells: _Cells, delimiter: str, where: str) -> list[float]:
    """A decimal comma is read as one unless it could as well be a thousands separator."""
    texts = {line: cell.replace("−", "-") for line, cell in cells.items()}
    commas = [text for text in texts.values() if "," in text]
    thousands = all(re.fullmatch(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}", text) for text in commas)
    has_points = any("." in text for text in texts.values())
    if not has_points and (delimiter == ";" or not thousands):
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
        first = spelled.setdefault(key, cell)
        if first != cell:
            raise InputError(
                f"{where} has both {first!r} and, on line {line}, {cell!r}: use one spelling"
            )
    return list(cells.values())


def _tidy(text: str) -> str:
    return " ".join(normal(text).split())
