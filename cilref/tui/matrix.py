"""The accuracy matrix, at as many digits as its pane has room for."""

from collections.abc import Iterator
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions
from rich.text import Text

from cilref.reports.terminal import cell_text
from cilref.runs.results import Results


@dataclass
class Matrix:
    results: Results

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        results, rows = self.results, self.results.accuracy
        fm, within = cell_text(results.fm), cell_text(results.fm_within_step)
        new, last = cell_text(results.just_learned), cell_text(results.last_accuracy)
        yield Text.assemble((f"FM {fm}", "bold"), f"  within step {within}")
        yield Text(f"just learned {new}  last {last}")
        width = next((w for w in (5, 3) if 3 + w * len(rows) <= options.max_width), 1)
        prefix = "f" if width > 3 else ""
        heads = (f"{prefix}{t % 10**width}".rjust(width) for t in range(1, len(rows) + 1))
        yield Text(" k " + "".join(heads), "dim", no_wrap=True)
        for k, row in enumerate(rows):
            cells = [
                (_digits(a, width).rjust(width), "bold" if i == k else "")
                for i, a in enumerate(row)
            ]
            yield Text.assemble((f"{k + 1:>2} ", "dim"), *cells, no_wrap=True)
        if width < 5:
            yield Text("in per cent" if width == 3 else "in tenths", "dim")


def _digits(accuracy: float | None, width: int) -> str:
    if accuracy is None:
        return "·"
    if width == 5:
        return cell_text(accuracy)
    return str(round(100 * accuracy) if width == 3 else min(int(10 * accuracy), 9))
