"""A file of prompts."""

from pathlib import Path

from etude.data.text_files import is_json_lines, open_text, read_rows
from etude.errors import DataError


def read_prompts(path: Path) -> list[str]:
    """A line each, blank ones aside; or JSON Lines with a `prompt` or else a `text` field."""
    if is_json_lines(path):
        prompts = [
            row.text("text" if "text" in row.fields and "prompt" not in row.fields else "prompt")
            for row in read_rows(path)
        ]
    else:
        with open_text(path) as file:
            prompts = [line.removesuffix("\n") for line in file if not line.isspace()]
    if not prompts:
        raise DataError(f"{path} holds no prompts.")
    return prompts
