"""The phrases that docs/troubleshooting.md quotes are still in the messages."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def quoted_phrases(page: str) -> list[str]:
    """The phrases in double quotes, outside of code. A phrase may run over the end of a line."""
    prose = re.sub(r"(?s)```.*?```|`.*?`", "", page)
    return [" ".join(phrase.split()) for phrase in re.findall(r'"([^"]+)"', prose)]


def strings_of(source: str) -> list[str]:
    """All strings but docstrings. Adjacent literals are joined, and an f-string is cut at its fields."""
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    return [
        node.value
        for node in nodes
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings
    ]


def test_each_quoted_phrase_is_in_a_string_of_the_source():
    phrases = quoted_phrases((ROOT / "docs" / "troubleshooting.md").read_text(encoding="utf-8"))
    assert phrases

    files = (ROOT / "src" / "lightning_seeds").rglob("*.py")
    strings = "\0".join(text for file in files for text in strings_of(file.read_text(encoding="utf-8")))
    assert [phrase for phrase in phrases if phrase not in strings] == []
