"""A report is plain data: tables, charts and notes. The terminal, PNG and CSV all show it."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from cilref._files import slug, write_csv, write_json

Values = list[float | None]

ACCURACIES = {  # A model that learns less seems to forget less, so FM never stands alone.
    "just learned": "just_learned",
    "last": "last_accuracy",
    "average": "average_accuracy",
    "FM": "fm",
    "FM within step": "fm_within_step",
}


@dataclass
class Table:
    title: str
    columns: list[str]
    rows: list[list[Any]]
    topic: str = ""  # the entry of `_equations.TOPICS` that explains it
    decimals: int = 2


@dataclass
class Chart:
    """Bars: a value of each series for each order, or each rank, counted from 1."""

    title: str
    series: dict[str, Values | None]  # None: undefined
    topic: str
    unit: str = "mean per subset"
    axis: str = "order"


@dataclass
class Report:
    name: str
    title: str
    data: str
    scale: str
    blocks: list[Table | Chart] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def context(self) -> str:
        return f"{self.data}, {self.scale} scale" if self.scale else self.data

    def save(self, folder: Path) -> list[Path]:
        """As JSON, and as CSV with a row for each value."""
        stem = file_stem(self.name, self.data, self.scale)
        files = [folder / f"{stem}.json", folder / f"{stem}.csv"]
        write_json(files[0], {"report": 1, **asdict(self)})
        rows = [[self.data, self.scale, b.title, *cell] for b in self.blocks for cell in _cells(b)]
        write_csv(files[1], [["data", "scale", "block", "row", "column", "value"], *rows])
        return files

    @classmethod
    def load(cls, path: Path) -> "Report":
        raw = json.loads(path.read_bytes())
        blocks = [Chart(**b) if "series" in b else Table(**b) for b in raw["blocks"]]
        return cls(raw["name"], raw["title"], raw["data"], raw["scale"], blocks, raw["notes"])


def file_stem(name: str, data: str, scale: str) -> str:
    return "_".join(slug(word) for word in (name, data, scale) if word)


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.{0 if unit == 'min' else 1}f} {unit}"
    return f"{seconds:.0f} s"


def _cells(block: Table | Chart) -> list[tuple[Any, str, Any]]:
    """(row, column, value). A table's row is named by its leading text."""
    if isinstance(block, Chart):
        return [
            (m, name, v) for name, vs in block.series.items() for m, v in enumerate(vs or [], 1)
        ]
    cells = []
    for row in block.rows:
        labels = next((i for i, value in enumerate(row) if not isinstance(value, str)), 1) or 1
        name = ", ".join(map(str, row[:labels]))
        cells += [(name, *cell) for cell in zip(block.columns[labels:], row[labels:], strict=True)]
    return cells
