"""Markdown in which users' text stays text."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from etude.config.yaml_text import to_yaml
from etude.reporting.text import one_line


def literal(text: str) -> str:
    """On one line, and between more backticks than it has in a row."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    space = " " if re.search("^[` ]|[` ]$|^$", text) else ""
    return f"{fence}{space}{one_line(text)}{space}{fence}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def block(language: str, lines: Iterable[str]) -> str:
    """No line may begin with a user's text."""
    return "\n".join([f"```{language}", *lines, "```"])


def front_matter(metadata: Mapping[str, Any]) -> str:
    return f"---\n{to_yaml(metadata)}---"
