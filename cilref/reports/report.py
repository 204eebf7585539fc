"""A report is plain data: tables, charts and notes. Every kind of output shows it."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import stdev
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
_COLUMNS = "data scale block row column value ci95 sd seed topic unit".split()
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
    samples: list[list[Values | None]] = field(default_factory=list)  # like `rows`: of each seed
    shows_sd: bool = False  # in place of the interval

    def cells(self) -> Iterator[list[tuple[Any, float | None]]]:
        """Each row as (value, spread) pairs."""
        for i, row in enumerate(self.rows):
            spreads = self.errors[i] if self.errors else [None] * len(row)
            if self.shows_sd and self.samples:
                spreads = [*map(_sd, self.samples[i])]
            yield list(zip(row, spreads, strict=True))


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
    samples: dict[str, list[Values]] = field(default_factory=dict)  # [order][seed] of each series
    whole: Values | None = None  # the strength, if the series are shares of it

    @property
    def is_logarithmic(self) -> bool:
        """Strength falls a hundredfold over the orders."""
        return self.topic == "strength"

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
    seeds: list[int] = field(default_factory=list)  # those of its blocks' samples

    @property
    def context(self) -> str:
        return f"{self.data}, {self.scale} scale" if self.scale else self.data

    def with_sd(self) -> "Report":
        blocks = [replace(b, shows_sd=True) if isinstance(b, Table) else b for b in self.blocks]
        note = "In tables, ± is the standard deviation over the seeds, and not the interval."
        return replace(self, blocks=blocks, notes=[*self.notes, note])

    def save(self, folder: Path) -> list[Path]:
        """As JSON and as CSV (docs/learners.md has its schema)."""
        stem = file_stem(self.name, self.data, self.scale)
        files = [folder / f"{stem}.json", folder / f"{stem}.csv"]
        write_json(files[0], {"report": 1, **asdict(self)})
        write_csv(files[1], [_COLUMNS, *self._rows()])
        return files

    def _rows(self) -> Iterator[list[Any]]:
        for block in self.blocks:
            unit = block.unit if isinstance(block, Chart) else None
            for row, column, value, error, samples in _cells(block):
                place = self.data, self.scale, block.title, row, column
                each = list(zip(self.seeds, samples, strict=True)) if samples else []
                if len(each) != 1:
                    seed = "mean" if each else None
                    yield [*place, value, error, _sd(samples), seed, block.topic, unit]
                for number, sample in each:
                    yield [*place, sample, None, None, number, block.topic, unit]

    @classmethod
    def load(cls, path: Path) -> "Report":
        raw = json.loads(path.read_bytes())
        blocks = [Chart(**b) if "series" in b else Table(**b) for b in raw["blocks"]]
        rest = blocks, raw["notes"], raw.get("seeds", [])
        return cls(raw["name"], raw["title"], raw["data"], raw["scale"], *rest)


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


def _sd(samples: Values | None) -> float | None:
    known = [sample for sample in samples or () if sample is not None]
    return stdev(known) if samples and len(known) == len(samples) > 1 else None


def _cells(block: Table | Chart) -> Iterator[tuple[Any, str, Any, float | None, Values | None]]:
    """(row, column, value, error, samples). A table's row is named by its leading text."""
    if isinstance(block, Chart):
        levels = {"seed control": block.control, "by chance": block.chance, "strength": block.whole}
        for name, values in (*block.series.items(), *levels.items()):
            errors, seeds = block.errors.get(name), block.samples.get(name)
            for i, value in enumerate(values or []):
                yield i + 1, name, value, errors[i] if errors else None, seeds[i] if seeds else None
        yield from ((m, "past the rounding floor", True, None, None) for m in block.rounded)
        return
    for i, row in enumerate(block.rows):
        labels = next((j for j, value in enumerate(row) if not isinstance(value, str)), 1) or 1
        name = ", ".join(map(str, row[:labels]))
        for j in range(labels, len(row)):
            error = block.errors[i][j] if block.errors else None
            samples = block.samples[i][j] if block.samples else None
            yield name, block.columns[j], row[j], error, samples
