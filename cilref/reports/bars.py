"""One bar of a chart in the terminal.

It is a heavy line, so that the bars of neighbouring rows stay apart, and a mark can cross it
without leaving a hole. It is dashed where its interval lies.
"""

from dataclasses import dataclass

from rich.text import Text

Span = tuple[float, float]  # from low to high
_CROSSED = {"━": "╋", "╍": "╋", "╸": "╋", "─": "╂", "╌": "╂", " ": "┃"}


@dataclass(frozen=True)
class Bar:
    value: float
    colour: str
    interval: Span | None = None
    chance: float | None = None
    control: float | None = None
    rest_colour: str = ""  # if given, a light line fills what the bar leaves of the scale

    def draw(self, scale: Span, room: int) -> Text:
        """In `room` cells, and one more for the zero line."""
        low, high = scale
        per_cell = (high - low) / room or 1.0
        left = _cells_below_zero(scale, room)
        cells = [self._cell((i - left) * per_cell, per_cell) for i in range(room)]

        def place(level: float) -> int:
            return min(left + int(level / per_cell), room - 1)

        if self.control is not None:
            cells[place(self.control)] = "◆", "bold"
        if self.chance is not None:
            stroke, _ = cells[place(self.chance)]
            cells[place(self.chance)] = _CROSSED.get(stroke, "╋"), "bold"
        return Text.assemble(*cells[:left], ("│", "dim"), *cells[left:])

    def _cell(self, start: float, width: float) -> tuple[str, str]:
        """The stroke and the colour of the cell that begins at this value."""
        bottom, top = sorted([0, self.value])
        covered = (min(top, start + width) - max(bottom, start)) / width
        if self.interval and self.interval[0] <= start + width / 2 <= self.interval[1]:
            return ("╍", self.colour) if covered >= 0.5 else ("╌", self.rest_colour or self.colour)
        if self.rest_colour:
            return ("━", self.colour) if covered >= 0.5 else ("─", self.rest_colour)
        if covered >= 0.75:
            return "━", self.colour
        if covered >= 0.25:
            return "╸" if self.value > 0 else "╺", self.colour
        return " ", ""


def _cells_below_zero(scale: Span, room: int) -> int:
    """Each side of the zero line that has values gets at least one cell."""
    low, high = scale
    if low >= 0:
        return 0
    if high <= 0:
        return room
    return min(max(round(room * low / (low - high)), 1), room - 1)
