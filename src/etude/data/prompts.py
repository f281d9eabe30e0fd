"""A file of prompts."""

from pathlib import Path
from typing import Any, NamedTuple

from etude.data.chat import Message
from etude.data.columns import Asked
from etude.data.dialogues import DialogueColumns, as_plain_prompt
from etude.data.tables import is_table, read_table
from etude.data.text_files import numbered_lines, open_text
from etude.errors import DataError

Prompt = str | list[Message]
_OTHER_NAMES = ("text", "question_text")


class NamedPrompt(NamedTuple):
    id: Any  # the row's own, or its number
    prompt: Prompt


def read_prompts(path: Path) -> list[NamedPrompt]:
    """A line each, blank ones aside; or a table. A conversation is cut before its last answer."""
    prompts = []
    if is_table(path):
        for number, row in enumerate(read_table(path), start=1):
            columns = DialogueColumns.of_prompts(
                [row], Asked(None, "a column's name to `prompt`"), _OTHER_NAMES
            )
            messages = columns.dialogue(row)
            messages = (
                messages[:-1] if len(messages) > 1 and messages[-1]["role"] == "assistant" else messages
            )
            prompt: Prompt = messages if columns.of_messages else as_plain_prompt(messages)
            named = [str(row.value(name)) for name in ("id", "example_id") if row.has(name)]
            prompts.append(NamedPrompt(named[0] if named else number, prompt))
    else:
        with open_text(path) as file:
            lines = [line.removesuffix("\n") for _, line in numbered_lines(file, path) if not line.isspace()]
        prompts = [NamedPrompt(number, line) for number, line in enumerate(lines, start=1)]
    if not prompts:
        raise DataError(f"{path} holds no prompts.")
    return prompts
