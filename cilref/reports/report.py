"""A report is plain data: tables, charts and notes. The terminal, PNG and CSV all show it."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from cilref.files import slug, write_csv, write_json
from cilref.runs.results import Results, Values

# A model that learns less seems to forget less, so FM never stands alone.
ACCURACIES: dict[str, Callable[[Results], float | None]] = {
    "just learned": lambda results: results.just_learned,
    "last": lambda results: results.last_accuracy,
    "average": lambda results: results.average_accuracy,
    "FM": lambda results: results.fm,
    "FM within step": lambda results: results.fm_within_step,
}
ROUNDING_LIMIT = 0.1  # of an order's strength
SEED_CONTROL = (
    'The seed control is what Eq. 4 calls "forgotten" between two networks of the same step that '
    "differ only in seed. They share no history, so it is a reference level, not something to "
    "subtract."
)


@dataclass
class Table:
    title: str
    columns: list[str]
    rows: list[list[Any]]
    topic: str = ""  # the entry of `topics.TOPICS` that explains it
    style: str = ".2f"  # the format of its numbers
    errors: list[Values] = field(default_factory=list)  # like `rows`: half of each 95% interval

    def cells(self) -> Iterator[list[tuple[Any, float | None]]]:
        """Each row as (value, error) pairs."""
        for i, row in enumerate(self.rows):
            yield list(zip(row, self.errors[i] if self.errors else [None] * len(row), strict=True))


@dataclass
class Chart:
    """Bars: a value of each series for each order, or each rank, counted from 1."""

    title: str
    series: dict[str, Values | None]  # None: undefined
    topic: str
    unit: str = "mean per subset"
    axis: str = "order"
    errors: dict[str, Values] = field(default_factory=dict)  # half of each 95% interval
    control: Values | None = None  # the seed control, a level for the first series
    chance: Values | None = None  # what is preserved by chance, a level for the second series
    rounded: list[int] = field(default_factory=list)  # the orders that are past the rounding floor

    def level(self, series: int) -> Values | None:
        return {0: self.control, 1: self.chance}.get(series)

    def label(self, order: int) -> str:
        return f"~{order}" if order in self.rounded else str(order)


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
        write_csv(files[1], [["data", "scale", "block", "row", "column", "value", "ci95"], *rows])
        return files

    @classmethod
    def load(cls, path: Path) -> "Report":
        raw = json.loads(path.read_bytes())
        blocks = [Chart(**b) if "series" in b else Table(**b) for b in raw["blocks"]]
        return cls(raw["name"], raw["title"], raw["data"], raw["scale"], blocks, raw["notes"])


def past_rounding_floor(runs: Iterable[Results]) -> list[int]:
    """The orders at which float32's error passes a tenth of the strength, in any of these runs."""
    shares = [enumerate(results.rounding or [], 1) for results in runs]
    return sorted({m for run in shares for m, share in run if (share or 0) > ROUNDING_LIMIT})


def file_stem(name: str, data: str, scale: str) -> str:
    return "_".join(slug(word) for word in (name, data, scale) if word)


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.{0 if unit == 'min' else 1}f} {unit}"
    return f"{seconds:.0f} s"


def _cells(block: Table | Chart) -> Iterator[tuple[Any, str, Any, float | None]]:
    """(row, column, value, error). A table's row is named by its leading text."""
    if isinstance(block, Chart):
        levels = {"seed control": block.control, "preserved by chance": block.chance}
        for name, values in (block.series | levels).items():
            for m, value in enumerate(values or [], 1):
                yield m, name, value, block.errors[name][m - 1] if name in block.errors else None
        yield from ((m, "past the rounding floor", True, None) for m in block.rounded)
        return
    for row in block.cells():
        labels = next((i for i, (value, _) in enumerate(row) if not isinstance(value, str)), 1) or 1
        name = ", ".join(str(value) for value, _ in row[:labels])
        for column, cell in zip(block.columns[labels:], row[labels:], strict=True):
            yield name, column, *cell
