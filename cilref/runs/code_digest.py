"""What identifies a user's code: a digest that comments, docstrings and layout do not change."""

import ast
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from cilref.config import InputError, digest
from cilref.runs import code_text

_MAY_HAVE_DOCSTRINGS = ast.Module, ast.ClassDef, ast.FunctionDef


def of_file(file: Path) -> str:
    """A digest of the file and of the user's modules that it imports, directly or not."""
    return of_trees(syntax_trees(file), code_text.unparse)


def of_trees(trees: list[ast.Module], unparse: Callable[[ast.Module], str]) -> str:
    digests = [digest(unparse(tree)) for tree in trees]
    return digests[0] if len(digests) == 1 else digest(digests)


def syntax_trees(file: Path) -> list[ast.Module]:
    """The tree of the file, and then those of the user's modules that it imports."""
    paths = [file.resolve()]
    folders = _users_folders(paths[0].parent)
    trees = []
    for path in paths:  # it grows as imports are found
        trees.append(_tree(path))
        for imported in _imported_files(trees[-1], path, folders):
            if imported not in paths:
                paths.append(imported)
    return trees


def _tree(file: Path) -> ast.Module:
    """Its code, without comments, docstrings and layout."""
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{file} failed to load: {type(error).__name__}: {error}") from error
    for node in ast.walk(tree):
        if isinstance(node, _MAY_HAVE_DOCSTRINGS) and ast.get_docstring(node):
            del node.body[0]
    return tree


def _users_folders(home: Path) -> list[Path]:
    """Where Python looks for modules, but for the standard library and what is installed."""
    folders = [home, *(Path(entry).resolve() for entry in sys.path)]
    return [folder for folder in folders if not _is_installed(folder)]


def _is_installed(folder: Path) -> bool:
    return folder.name in ("site-packages", "dist-packages") or (folder / "os.py").exists()


def _imported_files(tree: ast.Module, file: Path, folders: list[Path]) -> Iterator[Path]:
    """The files in these folders that its import statements name."""
    for node in ast.walk(tree):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        package = getattr(node, "module", None) or ""
        dots = getattr(node, "level", 0)  # of a relative import
        searched = [file.parents[dots - 1]] if dots else folders
        for folder in searched:
            for alias in node.names:
                yield from _files_of(f"{package}.{alias.name}".strip("."), folder)


def _files_of(module: str, folder: Path) -> Iterator[Path]:
    """Importing a.b.c runs a, a.b and a.b.c. cilref's own code is no part of the user's."""
    words = module.split(".")
    if words[0] == "cilref":
        return
    for depth in range(1, len(words) + 1):
        path = folder.joinpath(*words[:depth])
        yield from filter(Path.is_file, [path.with_suffix(".py"), path / "__init__.py"])
