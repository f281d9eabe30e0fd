"""The prompts of a call from Python."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from etude.config.arguments import described
from etude.data.chat_messages import Conversation, read_message
from etude.data.prompts import Prompt, prompt_in
from etude.data.python_tables import has_columns, holds_data, items_of
from etude.data.rows import Row
from etude.errors import DataError


class Prompts(NamedTuple):
    each: list[Prompt]
    listed: bool  # False for a text or a conversation that came alone

    @classmethod
    def of(cls, given: Any) -> "Prompts":
        if isinstance(given, str) or _is_row(given):
            return cls([_checked(given, 0)], listed=False)
        if not _is_list(given):
            raise DataError(
                f"prompt should be a text, a conversation or a list of them, not {described(given)}."
            )
        entries = list(items_of(given, "prompt"))
        if entries and isinstance(entries[0], Mapping) and not _is_row(entries[0]):
            return cls([_checked(entries, 0)], listed=False)
        return cls([_checked(entry, index) for index, entry in enumerate(entries)], listed=True)

    def answered_by(self, texts: list[str]) -> Any:
        return texts if self.listed or len(texts) > 1 else texts[0]


def _is_list(value: Any) -> bool:
    return holds_data(value) and not (has_columns(value) or isinstance(value, Mapping))


def _is_row(value: Any) -> bool:
    """A conversation with what else its template reads, such as `tools`."""
    return isinstance(value, Mapping) and "messages" in value


def _checked(prompt: Any, index: int) -> Prompt:
    row = Row(Path("prompt"), index, dict(prompt) if _is_row(prompt) else {}, "row")
    if isinstance(prompt, str):
        row.as_text(prompt, "text")
        return str(prompt)
    if _is_row(prompt):
        return prompt_in(row)
    if not (_is_list(prompt) and (messages := list(prompt))):
        raise row.error(f"should be a text or a list of messages, not {described(prompt)}")
    return Conversation([read_message(message, row) for message in messages])
