"""The table of runs, on the first screen and on a grid's."""

from typing import Any, ClassVar

from rich.text import Text
from textual.coordinate import Coordinate
from textual.widgets import DataTable

from cilref.runs.store import Run
from cilref.tui.listing import Row
from cilref.tui.page import STATUS_STYLES, VIM_KEYS


class RunsTable(DataTable[Text]):
    BINDINGS: ClassVar = VIM_KEYS

    def __init__(self) -> None:
        super().__init__(cursor_type="row", cursor_foreground_priority="css")
        self.listed: list[Row] = []
        self.marked: list[Run] = []  # for comparing; the first is the base
        self._cells: list[list[Text]] = []

    def on_mount(self) -> None:
        self.add_columns("", "status", "run", "steps", "last", "FM", "data")

    @property
    def current(self) -> Row | None:
        return self.listed[self.cursor_row] if self.listed else None

    def set_rows(self, rows: list[Row]) -> None:
        """Change only the cells that differ, and keep the cursor on its run."""
        targets: list[Any] = [row.target for row in rows]
        self.marked = [run for run in self.marked if run in targets]
        cells = [self._draw(row) for row in rows]
        if targets == [row.target for row in self.listed]:
            for y, (old, new) in enumerate(zip(self._cells, cells, strict=True)):
                for x in (x for x in range(len(new)) if old[x] != new[x]):
                    self.update_cell_at(Coordinate(y, x), new[x], update_width=True)
        else:
            at = self.current and self.current.target
            self.clear().add_rows(cells)
            self.move_cursor(row=targets.index(at) if at in targets else 0)
        self.listed, self._cells = rows, cells

    def _draw(self, row: Row) -> list[Text]:
        mark = str(self.marked.index(row.target) + 1) if row.target in self.marked else ""
        status = Text(
            "! " * (row.status in ("damaged", "failed")) + row.status,
            STATUS_STYLES.get(row.status, ""),
        )
        return [
            Text(mark, "bold"),
            status,
            *map(Text, (row.title, row.steps, row.last, row.fm, row.data)),
        ]
