"""Python code as text that is the same under every version of Python.

`ast.unparse` is that, except for f-strings. So they are written here, as Python 3.11 writes them.
"""

import ast
import copy

_QUOTES = "'", '"', '"""', "'''"


def unparse(tree: ast.AST, reuse_quotes: bool = False) -> str:
    """With `reuse_quotes`, an f-string takes a quote that its fields hold, as in Python 3.12."""
    return ast.unparse(_FStrings(reuse_quotes).visit(copy.deepcopy(tree)))


class _FStrings(ast.NodeTransformer):
    """Replaces each f-string by its text, in the form of a name."""

    def __init__(self, reuse_quotes: bool) -> None:
        self._reuse_quotes = reuse_quotes

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.Name:
        parts = [self._text(part) for part in node.values]
        deciding = [
            text
            for text, part in zip(parts, node.values, strict=True)
            if isinstance(part, ast.Constant) or not self._reuse_quotes
        ]
        body = "".join(parts)
        unused = [quote for quote in _QUOTES if not any(quote in text for text in deciding)]
        safe_at_the_end = [quote for quote in unused if not body.endswith(quote[0])]
        quote = (safe_at_the_end or unused or _QUOTES)[0]
        return ast.Name(f"f{quote}{body}{quote}")

    def _text(self, part: ast.expr) -> str:
        if isinstance(part, ast.FormattedValue):
            return self._field(part)
        assert isinstance(part, ast.Constant)
        escaped = (repr(character)[1:-1] for character in str(part.value))
        return "".join(escaped).replace("{", "{{").replace("}", "}}")

    def _field(self, field: ast.FormattedValue) -> str:
        text = ast.unparse(self.visit(field.value))
        if isinstance(field.value, ast.IfExp | ast.Lambda):
            text = f"({text})"
        if text.startswith("{"):
            text = f" {text}"
        if field.conversion != -1:
            text += f"!{chr(field.conversion)}"
        if isinstance(field.format_spec, ast.JoinedStr):
            text += ":" + "".join(map(self._text, field.format_spec.values))
        return f"{{{text}}}"
