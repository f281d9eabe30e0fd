"""A file of prompts."""

from pathlib import Path
from typing import Any, NamedTuple

from etude.data.chat_messages import Conversation
from etude.data.columns import Asked
from etude.data.dialogues import DialogueColumns
from etude.data.rows import Row
from etude.data.tables import is_table, read_table
from etude.data.text_files import numbered_lines, open_text
from etude.errors import DataError

Prompt = str | Conversation
_OTHER_NAMES = ("text", "question_text")


class NamedPrompt(NamedTuple):
    id: Any  # the row's own, or its number
    prompt: Prompt


def read_prompts(path: Path, encoding: str | None = None) -> list[NamedPrompt]:
    """A line each, blank ones aside; or a table."""
    prompts = []
    if is_table(path):
        for number, row in enumerate(read_table(path, encoding), start=1):
            named = [str(row.value(name)) for name in ("id", "example_id") if row.has(name)]
            prompts.append(NamedPrompt(named[0] if named else number, prompt_in(row)))
    else:
        with open_text(path, encoding) as file:
            lines = [line.removesuffix("\n") for _, line in numbered_lines(file, path) if not line.isspace()]
        prompts = [NamedPrompt(number, line) for number, line in enumerate(lines, start=1)]
    if not prompts:
        raise DataError(f"{path} holds no prompts.")
    return prompts


def prompt_in(row: Row) -> Conversation:
    """A row as training reads it, cut before its last answer."""
    columns = DialogueColumns.of_prompts([row], Asked(None, "a column's name to `prompt`"), _OTHER_NAMES)
    conversation = columns.conversation(row)
    answered = len(conversation.messages) > 1 and conversation.messages[-1]["role"] == "assistant"
    return conversation.until(-1) if answered else conversation


def shown_prompt(prompt: Prompt) -> Any:
    """As JSON shows it beside its continuation: a text, or messages."""
    if isinstance(prompt, str):
        return prompt
    return prompt.text if prompt.plain else prompt.messages
