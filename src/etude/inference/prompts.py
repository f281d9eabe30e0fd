"""The prompts of a call from Python."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from etude.config.arguments import described
from etude.data.prompts import Prompt
from etude.data.python_tables import has_columns, holds_data, items_of
from etude.data.rows import Row
from etude.errors import DataError


class Prompts(NamedTuple):
    each: list[Prompt]
    listed: bool  # False for a text or a conversation that came alone

    @classmethod
    def of(cls, given: Any) -> "Prompts":
        if isinstance(given, str):
            return cls([_checked(given, 0)], listed=False)
        if not _is_list(given):
            raise DataError(
                f"prompt should be a text, a conversation or a list of them, not {described(given)}."
            )
        entries = list(items_of(given, "prompt"))
        if entries and isinstance(entries[0], Mapping):
            return cls([_checked(entries, 0)], listed=False)
        return cls([_checked(entry, index) for index, entry in enumerate(entries)], listed=True)

    def answered_by(self, texts: list[str]) -> Any:
        return texts if self.listed or len(texts) > 1 else texts[0]


def _is_list(value: Any) -> bool:
    return holds_data(value) and not (has_columns(value) or isinstance(value, Mapping))


def _checked(prompt: Any, index: int) -> Prompt:
    row = Row(Path("prompt"), index, {}, "row")
    if isinstance(prompt, str):
        row.as_text(prompt, "text")
        return str(prompt)
    if not (_is_list(prompt) and (messages := list(prompt))):
        raise row.error(f"should be a text or a list of messages, not {described(prompt)}")
    for message in messages:
        content = message.get("content") if isinstance(message, Mapping) else None
        if not (isinstance(content, str | list) and isinstance(message.get("role"), str)):
            raise row.error("each message should be a mapping with a role and a content")
        row.as_text(content if isinstance(content, str) else None, "content")
    return messages
