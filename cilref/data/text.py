"""Names of files and lines of text, spelled in one way on every system."""

import re
import unicodedata
from pathlib import Path

from cilref.config import InputError


def read_lines(file: Path) -> list[tuple[str, str]]:
    """The lines of a text file that are not empty, each after its place, for use in messages."""
    try:
        lines = normal(file.read_text(encoding="utf-8-sig")).splitlines()
    except (OSError, UnicodeError) as error:
        raise InputError(f"{file} is not a readable UTF-8 file: {error}") from error
    return [(f"{file}, line {i}", line.strip()) for i, line in enumerate(lines, 1) if line.strip()]


def readable(name: str) -> str:
    """A file's name as text. Bytes that are not UTF-8, as from old archives, are Latin-1."""
    return normal(re.sub("[\udc80-\udcff]", lambda byte: chr(ord(byte[0]) - 0xDC00), name))


def normal(name: str) -> str:
    """macOS stores é as two characters, and other systems as one."""
    return unicodedata.normalize("NFC", name)
