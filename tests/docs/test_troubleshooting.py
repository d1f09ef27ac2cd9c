"""The phrases that docs/troubleshooting.md tells users to search for are still in the messages."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parents[2]
HEADER = "| The message says |"


def first_cells(page: str) -> Iterator[str]:
    """The first cell of each row in the tables of messages."""
    for table in re.findall(r"(?:^\|.*\n?)+", page, flags=re.MULTILINE):
        if table.startswith(HEADER):
            yield from (row.split("|")[1] for row in table.splitlines()[2:])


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
    cells = list(first_cells((ROOT / "docs" / "troubleshooting.md").read_text(encoding="utf-8")))
    assert cells, f"No table starts with {HEADER!r}"
    assert [cell for cell in cells if not re.search("`.+`", cell)] == []

    files = (ROOT / "src" / "lightning_seeds").rglob("*.py")
    strings = "\0".join(text for file in files for text in strings_of(file.read_text(encoding="utf-8")))
    phrases = [phrase for cell in cells for phrase in re.findall("`([^`]+)`", cell)]
    assert [phrase for phrase in phrases if phrase not in strings] == []
