"""A report is plain data: tables, charts and notes. Every kind of output shows it."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import stdev
from typing import Any, Self

from cilref.config import Config, Probing, digest
from cilref.data.storage import slug, write_csv, write_json
from cilref.reports import colours
from cilref.runs.results import VIEWS, Results, Values

# A model that learns less seems to forget less, so FM never stands alone.
ACCURACIES: dict[str, Callable[[Results], float | None]] = {
    "just learned": lambda results: results.just_learned,
    "last": lambda results: results.last_accuracy,
    "average": lambda results: results.average_accuracy,
    "FM": lambda results: results.fm,
    "FM within step": lambda results: results.fm_within_step,
}
SEED_CONTROL = (
    "◆ shows what an independently trained network shares: it is Eq. 4 between two networks of "
    "the same step that differ only in seed. It is a reference level, so do not subtract it."
)
UNRELIABLE = "unreliable: rounding error is over 10%"
_CSV_COLUMNS = "data scale block row column value ci95 sd seed topic unit note settings".split()
# Control characters, marks that reverse the text, and the bytes of a name that was not UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_Entry = tuple[Any, ...]  # for the CSV: row, column, value, error, each seed's value, and a note


def printable(value: Any) -> Any:
    """Text, or lists and dicts that hold text, with ESC and the like spelled out, as `\\x1b`."""
    if isinstance(value, str):
        return _UNPRINTABLE.sub(lambda sign: ascii(sign[0])[1:-1].replace("udc", "x"), value)
    if isinstance(value, dict):
        return {printable(key): printable(item) for key, item in value.items()}
    return [printable(item) for item in value] if isinstance(value, list | tuple) else value


class _Printable:
    """Names come from users' files, so all text is made safe once, before any output sees it."""

    def __post_init__(self) -> None:
        vars(self).update(printable(vars(self)))


@dataclass
class Table(_Printable):
    title: str
    columns: list[str]
    rows: list[list[Any]]
    topic: str = ""  # its kind, such as "fm", by which the terminal UI finds its explanation
    style: str = ".2f"  # the format of its numbers
    errors: list[Values] = field(default_factory=list)  # like `rows`: half of each 95% interval
    samples: list[list[Values | None]] = field(default_factory=list)  # like `rows`: of each seed
    shows_sd: bool = False  # in place of the interval
    starred: list[list[int]] = field(default_factory=list)  # [row, column] of significant values
    name: str = ""  # of its file, if that is not made from its title

    def is_text(self, column: int) -> bool:
        return any(isinstance(row[column], str) for row in self.rows)

    def texts(self) -> list[list[str]]:
        """The rows as they are shown, each number with its spread."""
        return [[self._text(i, j) for j in range(len(row))] for i, row in enumerate(self.rows)]

    def entries(self) -> Iterator[_Entry]:
        labels = self._label_columns()
        for i, row in enumerate(self.rows):
            for j in range(labels, len(row)):
                yield ", ".join(map(str, row[:labels])), self.columns[j], *self._cell(i, j)

    def _label_columns(self) -> int:
        """A row is named by its leading columns that hold text in every row, or by its first."""
        for j, column in enumerate(zip(*self.rows, strict=True)):
            if not all(isinstance(cell, str) for cell in column):
                return max(j, 1)
        return 1

    def _text(self, i: int, j: int) -> str:
        value, error, samples, star = self._cell(i, j)
        spread = _sd(samples) if self.shows_sd else error
        shown = cell_text(value, self.style) + star
        return shown if spread is None else f"{shown} ±{cell_text(spread, self.style)}"

    def _cell(self, i: int, j: int) -> tuple[Any, float | None, Values | None, str]:
        error = self.errors[i][j] if self.errors else None
        samples = self.samples[i][j] if self.samples else None
        return self.rows[i][j], error, samples, "*" if [i, j] in self.starred else ""


@dataclass
class Chart(_Printable):
    """Bars: a value of each series for each order, or each rank, counted from 1."""

    title: str
    series: dict[str, Values | None]  # None: undefined
    topic: str
    unit: str = "mean per subset"
    axis: str = "order"
    errors: dict[str, Values] = field(default_factory=dict)  # half of each 95% interval
    control: Values | None = None  # the seed control, a level for the series "forgotten"
    chance: Values | None = None  # what is preserved by chance, a level for "preserved"
    rounded: list[int] = field(default_factory=list)  # the orders that rounding makes unreliable
    samples: dict[str, list[Values]] = field(default_factory=dict)  # [order][seed] of each series
    whole: Values | None = None  # the strength, if the series are shares of it
    unmeasured: list[int] = field(default_factory=list)  # the orders past --max-order
    intervals: dict[str, list[Values]] = field(default_factory=dict)  # of one run: [low, high]
    chances: dict[str, Values] = field(default_factory=dict)  # if each series has its own level
    models: list[str] = field(default_factory=list)  # all that are compared, to share out colours
    shows_sd: bool = False  # in place of the interval over the seeds
    name: str = ""  # of its file, if that is not made from its title

    @property
    def is_logarithmic(self) -> bool:
        """Strength falls a hundredfold over the orders."""
        return self.topic == "strength"

    @property
    def is_share(self) -> bool:
        return self.unit == VIEWS["share"]

    @property
    def is_part_of_one(self) -> bool:
        """Are its values shares, which lie between 0 and 1, and not differences of shares?"""
        return self.topic == "forgotten_share" or bool(self.whole)

    @property
    def length(self) -> int:
        return max(len(series or ()) for series in [*self.series.values(), self.whole])

    @property
    def values(self) -> list[float]:
        """All that are defined, of every series."""
        return [v for series in self.series.values() for v in series or () if v is not None]

    @property
    def left_out(self) -> str:
        """Such as "orders 4 to 12: not measured"."""
        orders = self.unmeasured
        if len(orders) > 1:
            return f"orders {orders[0]} to {orders[-1]}: not measured"
        return f"order {orders[0]}: not measured" if orders else ""

    @property
    def spread_name(self) -> str:
        """What `span` gives. It is empty if there is nothing."""
        if self.errors:
            return f"{'standard deviation' if self.shows_sd else '95% interval'} over the seeds"
        return "95% interval over the probes" if self.intervals else ""

    def spread(self, name: str, order: int) -> float | None:
        """What follows the ± of a mean over seeds."""
        if self.shows_sd:
            return _sd(at(self.samples.get(name), order))
        return at(self.errors.get(name), order)

    def span(self, name: str, order: int) -> tuple[float, float] | None:
        """The two ends of a value's error bar. That of a share stays between 0 and 1."""
        value = at(self.series[name], order)
        half = self.spread(name, order)
        if value is not None and half is not None:
            low, high = value - half, value + half
        else:
            low, high = at(self.intervals.get(name), order) or (None, None)
        if low is None or high is None:
            return None
        return (max(low, 0), min(high, 1)) if self.is_part_of_one else (low, high)

    def chance_of(self, name: str) -> Values | None:
        return self.chance if name == "preserved" else self.chances.get(name)

    def control_of(self, name: str) -> Values | None:
        return self.control if name == "forgotten" else None

    def colour(self, name: str) -> str:
        return colours.of_series(list(dict.fromkeys([*self.models, *self.series])))[name]

    def label(self, order: int) -> str:
        return f"~{order}" if order in self.rounded else str(order)

    def entries(self) -> Iterator[_Entry]:
        for name, values in (*self.series.items(), *self._beside_the_series()):
            for order, value in enumerate(values or [], 1):
                error = at(self.errors.get(name), order)
                samples = at(self.samples.get(name), order)
                note = UNRELIABLE if order in self.rounded else ""
                yield order, name, value, error, samples, note
            for order in self.unmeasured if values else []:
                yield order, name, None, None, None, "not measured"

    def _beside_the_series(self) -> Iterator[tuple[str, Values | None]]:
        yield "seed control", self.control
        yield "by chance", self.chance
        yield "strength", self.whole
        for name, level in self.chances.items():
            yield f"{name}, by chance", level
        for name, intervals in self.intervals.items():
            yield f"{name}, low", [at(ends, 1) for ends in intervals]
            yield f"{name}, high", [at(ends, 2) for ends in intervals]


@dataclass
class Report(_Printable):
    name: str
    title: str
    data: str
    scale: str
    blocks: list[Table | Chart] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    seeds: list[int] = field(default_factory=list)  # those of its blocks' samples
    settings: str = ""  # besides the data and the scale, as flags
    runs: list[str] = field(default_factory=list)  # the `run_label` of each
    printed: int | None = None  # a command prints only so many blocks, and saves them all
    finding: str = ""  # it comes before everything else

    def __post_init__(self) -> None:
        """Only the finding may have several lines."""
        lines = self.finding.split("\n")
        super().__post_init__()
        self.finding = "\n".join(printable(lines))

    @property
    def context(self) -> str:
        parts = self.data, self.scale and f"{self.scale} scale", self.settings
        return ", ".join(filter(None, parts))

    @property
    def stem(self) -> str:
        """The name of its files. Other settings give another, so they replace no saved report."""
        ending = digest([self.settings, self.runs])[:6] if self.settings or self.runs else ""
        return file_stem(self.name, self.data, self.scale, ending)

    def with_sd(self) -> Self:
        blocks = [replace(block, shows_sd=True) for block in self.blocks]
        note = "± and the error bars show the standard deviation over the seeds, not the interval."
        notes = [*self.notes, note] if len(self.seeds) > 1 else self.notes
        return replace(self, blocks=blocks, notes=notes, settings=f"{self.settings} --sd".strip())

    def pieces(self, folder: Path) -> Iterator[tuple[Table | Chart, Path]]:
        """Each block, and a file that is named after what it shows, still without its suffix."""
        taken = Counter[str]()
        for block in self.blocks:
            name = block.name or _words_of(block.title) or "untitled"
            taken[name] += 1
            number = f"-{taken[name]}" if taken[name] > 1 else ""
            yield block, folder / self.stem / f"{name}{number}"

    def save(self, folder: Path) -> list[Path]:
        """As JSON and as CSV, whose columns docs/reproduce.md describes."""
        files = [folder / f"{self.stem}.json", folder / f"{self.stem}.csv"]
        write_json(files[0], {"report": 1, **asdict(self)})
        write_csv(files[1], [_CSV_COLUMNS, *self._rows()])
        return files

    def _rows(self) -> Iterator[list[Any]]:
        for block in self.blocks:
            unit = block.unit if isinstance(block, Chart) else None
            for row, column, value, error, samples, note in block.entries():
                place = self.data, self.scale, block.title, row, column
                about = block.topic, unit, note, self.settings
                each = list(zip(self.seeds, samples or [], strict=False))
                if len(each) != 1:
                    yield [*place, value, error, _sd(samples), "mean" if each else None, *about]
                for seed, sample in each:
                    yield [*place, sample, None, None, seed, *about]

    @classmethod
    def load(cls, path: Path) -> "Report":
        raw = json.loads(path.read_bytes())
        del raw["report"]
        blocks = [Chart(**b) if "series" in b else Table(**b) for b in raw["blocks"]]
        return cls(**raw | {"blocks": blocks})


def at(values: Sequence[Any] | None, place: int) -> Any:
    """The value at an order or a rank, counted from 1. It is None if there are no values."""
    return values[place - 1] if values else None


def cell_text(value: Any, style: str = ".2f") -> str:
    """A number that rounds to zero has no minus sign."""
    if value is None:
        return "–"
    return format(value, "z" + style) if isinstance(value, float) else str(value)


def listed(words: Sequence[str], last: str = "and") -> str:
    """Such as "a, b and c"."""
    return f"{', '.join(words[:-1])} {last} {words[-1]}" if len(words) > 1 else words[0]


def run_label(folder: Path, config: Config, probing: Probing) -> str:
    return f"{folder.name} {digest([vars(config), vars(probing)])}"


def file_stem(*words: str) -> str:
    return "_".join(slug(word) for word in words if word)


def _words_of(title: str) -> str:
    """Its plain words. Those in the last brackets tell a report's columns apart, so they stay."""
    spelled = title.lower().replace("δ", "delta ").replace("÷", "over")
    heading, _, column = spelled.rpartition(" (") if spelled.endswith(")") else (spelled, "", "")
    words = re.findall("[a-z0-9]+", heading.partition(", on ")[0])[:8]
    return "-".join(words + re.findall("[a-z0-9]+", column))[:100]


def _sd(samples: Values | None) -> float | None:
    known = [sample for sample in samples or () if sample is not None]
    if len(known) < 2 or None in (samples or ()):
        return None
    return stdev(known)
