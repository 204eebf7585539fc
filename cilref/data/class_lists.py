"""The file that `--class-list` names. A line is understood whole, or it is refused."""

import re
from collections.abc import Sequence
from pathlib import Path

from cilref.config import InputError
from cilref.data.images import SUFFIXES
from cilref.data.sources import TEST, TRAIN, Source
from cilref.data.text import read_lines

_BETWEEN = r"""\s,;"'\[\]"""  # the characters that may stand between names
_COMMENT = re.compile(r"(^|\s)(#|//).*")
_NUMBER = re.compile(r"\d+[.:)]?")
_SUFFIX = "|".join(map(re.escape, SUFFIXES))
_IMAGE_AND_LABEL = re.compile(rf"(.*?(?:{_SUFFIX}))([{_BETWEEN}][^/\\]*)?", re.IGNORECASE)


def read(file: str, source: Source) -> list[str]:
    """The classes that the file names, in the source's order."""
    lines = read_lines(Path(file).expanduser())
    known = _Names(source.classes)
    _check_numbering(lines, known)
    chosen = set()
    for where, line in lines:
        names = known.on_line(line)
        if names is None:
            raise InputError(
                f"{where}: {line!r} is neither names of classes of {source.name} nor a path with "
                "one such name in it. Write one name on each line, and # before a comment"
            )
        chosen.update(names)
    if len(chosen) < 2:
        raise InputError(f"{file} names fewer than two classes")
    return [name for name in source.classes if name in chosen]


class _Names:
    """Finds the names of classes in text. Each method gives None for text that is unclear."""

    def __init__(self, classes: Sequence[str]) -> None:
        self.all = set(classes)
        # The longest comes first, so that "hot dog" is never taken for "dog".
        any_name = "|".join(map(re.escape, sorted(classes, key=len, reverse=True)))
        self._pattern = re.compile(rf"(?<![^{_BETWEEN}])(?:{any_name})(?![^{_BETWEEN}])")

    def on_line(self, line: str) -> list[str] | None:
        if line in self.all:
            return [line]
        line = _COMMENT.sub("", line).strip()
        if not _words(line):
            return []
        if line.startswith(";"):  # this is a comment in some files, and an empty column in others
            return None
        image = _IMAGE_AND_LABEL.fullmatch(line)
        if image:
            return self._of_image(path=image[1], label=image[2] or "")
        return self._listed(line) or self._in_path(re.split(r"[/\\]", line.rstrip("/\\")))

    def _of_image(self, path: str, label: str) -> list[str] | None:
        """The class in an image's path or else its label, unless that may be just an id."""
        in_path = self._in_path(re.split(r"[/\\]", path)[:-1])
        if in_path:
            return in_path
        label = label.strip(" \t,;\"'")
        return [label] if label in self.all and not label.isdecimal() else None

    def _listed(self, line: str) -> list[str] | None:
        """Names alone, one name with its number, or an id of WordNet's with its description."""
        first = _words(line)[0]
        if first in self.all and re.fullmatch(r"n\d{8}", first):
            return [name for name in _words(line) if name in self.all]
        names = self._pattern.findall(line)
        rest = _words(self._pattern.sub(" ", line))
        if len(names) == len(rest) == 1 and _NUMBER.fullmatch(rest[0]):
            is_unknown_class = names[0].isdecimal() and rest[0].isdecimal()
            return None if is_unknown_class else names
        return None if rest else names

    def _in_path(self, folders: list[str]) -> list[str] | None:
        """The one folder that is a class. A train/ with a folder below it is a split."""
        if not folders:
            return None
        if folders[0] not in self.all:  # a quotation mark or the line's number may come first
            folders[0] = re.sub(r"""^(\d+[\s,;]+)?["']?""", "", folders[0])
        if folders[-1] not in self.all:  # or a label may come last
            folders[-1] = re.sub(r"""["']?([\s,;]+\d+)?$""", "", folders[-1])
        above = [folder for folder in folders[:-1] if folder.lower() not in (*TRAIN, *TEST)]
        candidates = {*above, folders[-1]}
        names = candidates & self.all
        if len(names) != 1 or any(map(self._pattern.search, candidates - names)):
            return None
        return list(names)


def _check_numbering(lines: list[tuple[str, str]], known: _Names) -> None:
    """Where classes are called by numbers, a first column that counts the lines is ambiguous."""
    rows = [(where, _words(_COMMENT.sub("", line))) for where, line in lines]
    rows = [(where, words) for where, words in rows if words]
    if len(rows) < 2 or not all(len(words) == 2 and words[1] in known.all for _, words in rows):
        return
    column = [words[0] for _, words in rows]
    counts = [[str(start + i) for i in range(len(rows))] for start in (0, 1)]
    if column in counts and known.all.intersection(column):
        raise InputError(
            f"{rows[0][0]}: the first column may number the lines, or may name classes. Write one "
            "name on each line"
        )


def _words(text: str) -> list[str]:
    return re.findall(rf"[^{_BETWEEN}]+", text)
