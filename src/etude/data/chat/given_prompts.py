"""The prompts that a user gives a model to answer: texts, conversations, and the rows of a table."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from etude.config.arguments import describe_value
from etude.data.chat.columns import ChatColumns
from etude.data.chat.dataset import Prompt, without_last_answer
from etude.data.chat.messages import Conversation, read_message
from etude.data.chat.prompt_format import NO_FORMAT, PromptFormat
from etude.data.io.columns import ColumnChoice
from etude.data.io.downloads import to_local_path
from etude.data.io.python_data import has_columns, holds_data, iter_items, read_python_rows
from etude.data.io.rows import Row
from etude.data.io.tables import is_table, read_table
from etude.data.io.text_files import numbered_lines, open_text
from etude.errors import ConfigError, DataError
from etude.utils.files import expand_user
from etude.utils.logging import logger

_OTHER_PROMPTS = ("text", "question_text")  # names that only a table without answers may use
STANDARD_COLUMN = ColumnChoice(None, "a column's name to `prompt`")

Entry = Prompt | Row
Result = TypeVar("Result")


class Answered(NamedTuple, Generic[Result]):
    """One sample for one prompt. A row with no text has neither a `prompt` nor a `result`."""

    entry: Entry
    prompt: Prompt | None
    result: Result | None

    @property
    def fields(self) -> Mapping[str, Any]:
        """The row's own columns, or the prompt as it was given."""
        return self.entry.fields if isinstance(self.entry, Row) else {"prompt": prompt_to_json(self.entry)}


class Prompts(NamedTuple):
    """Prompts as they were given, before a model's pattern is put around them."""

    entries: list[Entry]
    column: ColumnChoice = STANDARD_COLUMN  # of the rows
    listed: bool = True  # False for a text, a conversation or a row that came alone

    @classmethod
    def read(
        cls, file: str | Path, encoding: str | None = None, column: ColumnChoice = STANDARD_COLUMN
    ) -> "Prompts":
        """Read a file's prompts: one for each row of a table, or for each line that is not blank."""
        path = expand_user(to_local_path(os.fspath(file), "the prompts"))
        entries: list[Entry]
        if is_table(path):
            entries = list(read_table(path, encoding))
        else:
            with open_text(path, encoding) as text:
                entries = [line.removesuffix("\n") for _, line in numbered_lines(text, path) if line.strip()]
        if not entries:
            raise DataError(f"{path} holds no prompts.")
        return cls(entries, column)

    @classmethod
    def of(cls, given: Any, column: ColumnChoice = STANDARD_COLUMN) -> "Prompts":
        """Parse what Python gives: a text, a conversation or a row; a list of them; a table; or a `Path`."""
        if isinstance(given, Path):
            return cls.read(given, column=column)
        if isinstance(given, str | Mapping):
            return cls([_parse_entry(given, 0)], column, listed=False)
        if has_columns(given):
            return cls(list(read_python_rows(given, "prompt", "prompt")), column)
        if not holds_data(given):
            raise DataError(
                f"prompt should be a text, a conversation or a list of them, not {describe_value(given)}."
            )
        items = list(iter_items(given, "prompt"))
        if items and _is_message(items[0]):
            return cls([_parse_entry(items, 0)], column, listed=False)
        return cls([_parse_entry(item, index) for index, item in enumerate(items)], column)

    def formatted(self, prompt_format: PromptFormat = NO_FORMAT) -> list[Prompt | None]:
        """Return each prompt in the pattern, or None for a row with no text. A conversation stays as it is.

        The system prompt is not added here, since it depends on whether the model chats.
        """
        pattern = replace(prompt_format, system=None)
        if self.column.names and not any(isinstance(entry, Row) for entry in self.entries):
            raise ConfigError(f"{self.column.key} is for a table, and these prompts are not one.")
        return [self._format(entry, pattern) for entry in self.entries]

    def answer(
        self, respond: Callable[[list[Prompt]], Iterable[Result]], prompt_format: PromptFormat, samples: int
    ) -> Iterator[Answered[Result]]:
        """Yield each entry with each of its `samples` results, which `respond` gives in that order."""
        prompts = self.formatted(prompt_format)
        if empty := prompts.count(None):
            logger.warning(f"{empty:,} row(s) have no prompt, so their answer is null")
        usable = [prompt for prompt in prompts if prompt is not None]
        results = iter(respond(usable) if usable else ())
        for entry, prompt in zip(self.entries, prompts, strict=True):
            for _ in range(samples):
                yield Answered(entry, prompt, None if prompt is None else next(results))

    def ids(self) -> list[Any]:
        """Return the id under which each prompt's output is written: its row's own, or its number."""
        ids: list[Any] = list(range(1, len(self.entries) + 1))
        for index, entry in enumerate(self.entries):
            if isinstance(entry, Row) and (name := next(filter(entry.has, ("id", "example_id")), None)):
                ids[index] = str(entry.value(name))
        return ids

    def to_result(self, texts: list[str | None]) -> Any:
        """Return the texts as a list, or the only one alone if its prompt came alone."""
        return texts if self.listed or len(texts) > 1 else texts[0]

    def _format(self, entry: Entry, pattern: PromptFormat) -> Prompt | None:
        if not isinstance(entry, Row):
            return pattern.wrap(entry) if isinstance(entry, str) else entry
        prompt = row_to_prompt(entry, self.column, pattern)
        return None if prompt.plain and not pattern.own_texts(prompt.messages)[-1].strip() else prompt


def row_to_prompt(
    row: Row, column: ColumnChoice = STANDARD_COLUMN, prompt_format: PromptFormat = NO_FORMAT
) -> Conversation:
    """Read a row as training does, and cut it before its last answer."""
    columns = ChatColumns.find_for_prompts([row], column, _OTHER_PROMPTS, prompt_format=prompt_format)
    return without_last_answer(columns.conversation(row))


def prompt_to_json(prompt: Prompt) -> Any:
    """Return a prompt as JSON output shows it: a text, or a list of messages."""
    if isinstance(prompt, str):
        return prompt
    return prompt.text if prompt.plain else prompt.messages


def _is_message(item: Any) -> bool:
    return isinstance(item, Mapping) and "messages" not in item and bool({"role", "from"} & item.keys())


def _parse_entry(given: Any, index: int) -> Entry:
    row = Row(Path("prompt"), index, dict(given) if isinstance(given, Mapping) else {}, "row")
    if isinstance(given, str):
        row.as_text(given, "text")
        return str(given)
    if isinstance(given, Mapping) and not _is_message(given):
        return row
    is_list = holds_data(given) and not (has_columns(given) or isinstance(given, Mapping))
    messages = list(given) if is_list else []
    if not messages:
        raise row.error(f"should be a text or a list of messages, not {describe_value(given)}")
    return Conversation([read_message(message, row) for message in messages])
