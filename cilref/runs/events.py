"""events.jsonl: one JSON object a line. A run appends to it, and any process may follow it."""

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

Event = dict[str, Any]
_TAIL = 16384  # bytes, which is more than the longest event


def append(file: Path, kind: str, **fields: Any) -> Event:
    event = {"event": kind, "time": round(time.time(), 2), **fields}
    with file.open("a", encoding="utf-8") as stream:
        stream.write(json.dumps(event) + "\n")
    return event


def read(file: Path, offset: int = 0) -> tuple[list[Event], int]:
    """The whole lines from a byte offset on, and the offset to ask for next."""
    try:
        with file.open("rb") as stream:
            stream.seek(offset)
            whole, newline, _ = stream.read().rpartition(b"\n")
    except FileNotFoundError:
        return [], offset
    events = []
    for line in whole.splitlines():
        with suppress(ValueError):
            event = json.loads(line)
            if isinstance(event, dict) and "event" in event:
                events.append(event)
    return events, offset + len(whole) + len(newline)


def last_kind(file: Path) -> str | None:
    """The kind of the latest event. Only the end of the file is read."""
    size = file.stat().st_size if file.exists() else 0
    events, _ = read(file, max(size - _TAIL, 0))
    return events[-1]["event"] if events else None


def drop_unfinished_line(file: Path) -> None:
    """A writer that is killed can leave half a line."""
    with suppress(FileNotFoundError), file.open("r+b") as stream:
        stream.truncate(stream.read().rfind(b"\n") + 1)
