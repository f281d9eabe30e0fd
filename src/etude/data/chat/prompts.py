"""Data for reinforcement learning, where each row is a prompt with whatever its reward reads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from etude.config.rewards import list_reward_functions
from etude.config.settings import Settings
from etude.data.chat.columns import EXTRA_KEY, ChatColumns, find_messages, is_chat_column
from etude.data.chat.dataset import ChatRecord, ConversationBuilder, without_last_answer
from etude.data.chat.messages import read_message
from etude.data.chat.preferences import unpack_input
from etude.data.chat.references import SOLUTIONS, split_references
from etude.data.io.columns import ColumnChoice, find_columns, unclear_column_error
from etude.data.io.rows import Row, format_names
from etude.utils.logging import logger

_OTHER_PROMPTS = ("problem", "text")
_ANSWERS = ("answer", *SOLUTIONS, "target", "completion", "response", "output", "references")


@dataclass(frozen=True)
class PromptRecord(ChatRecord):
    """One prompt. Its `conversation` ends where the model is to answer."""

    right_answers: Sequence[str]  # as far as the row has any
    fields: Mapping[str, Any]  # the whole row


class PromptDatasetBuilder(ConversationBuilder[PromptRecord]):
    """Builds a dataset of prompts. Rows with the same prompt stay in one split."""

    def _interpret(self, rows: Sequence[Row], given: int) -> tuple[list[PromptRecord], Settings]:
        rows = list(map(unpack_input, rows))
        columns = ChatColumns.find_for_prompts(
            rows, self._text, _OTHER_PROMPTS, prompt_format=self._choose_format(rows)
        )
        answer = find_columns(rows, self._label, _ANSWERS, columns.prompt)
        if len(answer) > 1:
            raise unclear_column_error(rows[0], "the right answer", f"{self._label.key} to one")
        extras = ColumnChoice(self._options["extra_column"], EXTRA_KEY)
        columns = columns.with_extras(rows, extras, answer).without_answer_extras()
        self._records = [_read_record(row, columns, answer) for row in rows]
        answers = f", with the right answers in {answer[0]!r}" if answer else ""
        logger.info(f"Reading {format_names(columns.prompt + columns.extras)} as prompts{answers}")
        return self._records, {
            "data.text_column": columns.prompt,
            "data.label_column": answer[0] if answer else None,
            EXTRA_KEY: columns.extras,
            "objective.chat": self._choose_chat(self._records, columns),
        }

    def _texts(self, record: PromptRecord) -> Sequence[str]:
        return [*record.texts, *record.right_answers]

    def _identifying_texts(self, record: PromptRecord) -> Sequence[str]:
        return record.texts

    def _warn_of_unread_texts(self, rows: Sequence[Row], settings: Settings) -> None:
        if not list_reward_functions(self._options["reward"]):  # which may read any column
            super()._warn_of_unread_texts(rows, settings)


def _read_record(row: Row, columns: ChatColumns, answer_column: Sequence[str]) -> PromptRecord:
    whole = columns.for_row(row).conversation(row)
    prompt = without_last_answer(whole)
    texts = columns.prompt_format.own_texts(prompt.messages)
    if not any(map(str.strip, texts)):
        raise row.error("the prompt is empty")
    if prompt is not whole and not is_chat_column(columns.prompt[0]):
        raise row.error("the prompt ends in an assistant's message, but the model writes whole answers")
    answers = [message["content"] for message in whole.messages[len(prompt.messages) :]]
    if answer_column and row.has(answer_column[0]):
        answers = _read_right_answers(row, answer_column[0])
    return PromptRecord(
        prompt.as_prompt(), row.place, texts, [each for each in answers if each.strip()], row.fields
    )


def _read_right_answers(row: Row, column: str) -> list[str]:
    """Read a text, a number, a list of those, or messages. Anything else is left to a user's own reward."""
    if messages := find_messages(row.value(column)):
        return [read_message(messages[-1], row)["content"]]
    cells = split_references(row, column)
    return [row.as_text(str(cell), column) for cell in cells if isinstance(cell, str | int | float)]
