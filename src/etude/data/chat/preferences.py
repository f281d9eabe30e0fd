"""Preference data, where each row has a prompt, a chosen answer and a rejected one.

An answer is a text or a list of messages. The prompt may have columns of its own, or be what the two answers
begin with, or both. OpenAI's format keeps it under `input`, with its tools.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from operator import eq

from etude.config.settings import Settings
from etude.data.chat.dataset import (
    EXTRA_KEY,
    ChatColumns,
    ChatRecord,
    ConversationBuilder,
    has_answer,
    read_answer,
)
from etude.data.chat.messages import Conversation, Message, to_conversation
from etude.data.io.columns import ColumnChoice, find_columns, unclear_column_error
from etude.data.io.rows import Row, format_names, is_blank
from etude.errors import ConfigError
from etude.utils.logging import logger
from etude.utils.sequences import common_prefix_length

# Names with a space between them are the chosen answer's column and the rejected one's.
_ANSWERS = (
    *("chosen rejected", "preferred_output non_preferred_output", "chosen_response rejected_response"),
    *("response_chosen response_rejected", "response_j response_k"),
)
_WORD_AND_SPACE = re.compile(r"\A\w*\s*")
_SENTENCE_ENDS = ".?!:\n。？！："


@dataclass(frozen=True)
class PreferenceRecord(ChatRecord):
    """One row of preference data. Its `conversation` ends in the chosen answer."""

    rejected: Conversation
    prompt_length: int  # how many messages the two conversations have before their answers

    @property
    def conversations(self) -> Sequence[Conversation]:
        return self.conversation, self.rejected

    def answer_texts(self) -> list[str]:
        """Return what the chosen and the rejected answer say."""
        answers = (each.messages[self.prompt_length :] for each in self.conversations)
        return ["\n\n".join(message["content"] for message in messages) for messages in answers]


class PreferenceDatasetBuilder(ConversationBuilder[PreferenceRecord]):
    """Builds a dataset of pairs of answers. Rows with the same prompt stay in one split."""

    _unusable_reason = "two equal answers or an empty one"

    def _interpret(self, rows: Sequence[Row], given: int) -> tuple[list[PreferenceRecord | None], Settings]:
        rows = list(map(unpack_input, rows))
        extras = ColumnChoice(self._options["extra_column"], EXTRA_KEY)
        columns = PreferenceColumns.find(rows, self._text, self._label, extras)
        records = [columns.read(row) for row in rows]
        self._records = [record for record in records if record]
        chat = self._choose_chat(self._records, columns.prompt)
        if bare := next((row for row in rows if columns.is_bare_text(row)), None):
            if chat:
                raise ConfigError(
                    f"{bare.place} has two plain texts and no prompt, so a chat template cannot tell what "
                    "the user said. Give the prompt a column, or train on such rows alone, without "
                    "objective.chat."
                )
            chat = False
        read = columns.prompt.prompt + columns.prompt.extras
        prompt = format_names(read) if columns.prompt.prompt else "what they begin with"
        logger.info(f"Preferring {columns.chosen!r} to {columns.rejected!r}, as answers to {prompt}")
        return records, {
            "data.text_column": columns.prompt.prompt or None,
            "data.label_column": [columns.chosen, columns.rejected],
            EXTRA_KEY: columns.prompt.extras,
            "objective.chat": chat,
        }

    def _texts(self, record: PreferenceRecord) -> Sequence[str]:
        return [record.conversation.text, record.answer_texts()[1]]

    def _identifying_texts(self, record: PreferenceRecord) -> Sequence[str]:
        return record.texts


@dataclass(frozen=True)
class PreferenceColumns:
    """Which columns of a table make up a pair."""

    prompt: ChatColumns  # whose own `prompt` is empty if the table has no such column
    chosen: str
    rejected: str

    @classmethod
    def find(
        cls, rows: Sequence[Row], prompt: ColumnChoice, answers: ColumnChoice, extras: ColumnChoice
    ) -> "PreferenceColumns":
        """Find the columns that the user chose, or else those with standard names."""
        found = find_columns(rows, answers, _ANSWERS)
        if len(found) != 2:
            remedy = f"{answers.key} to those two, the chosen one first"
            raise unclear_column_error(rows[0], "the chosen and the rejected answer", remedy)
        columns = ChatColumns.find_for_prompts(rows, prompt, required=False)
        return cls(columns.with_extras(rows, extras, found).without_answer_extras(), *found)

    def read(self, row: Row) -> PreferenceRecord | None:
        """Read a row as a pair, or return None if its answers are equal or one is empty."""
        chosen, rejected = (read_answer(row, name) for name in (self.chosen, self.rejected))
        if chosen == rejected:
            return None
        if isinstance(chosen, str) and isinstance(rejected, str) and self.is_bare_text(row):
            return self._split_texts(row, chosen, rejected)
        answers = [_as_messages(each) for each in (chosen, rejected)]
        # What both do before they differ, such as calling a tool, is a prompt to the rest.
        shared = len(list(takewhile(bool, map(eq, answers[0][:-1], answers[1][:-1]))))
        for name, messages in zip((self.chosen, self.rejected), answers, strict=True):
            if messages[-1]["role"] != "assistant":
                raise row.error(f"{name!r} should end in an assistant's message")
            if messages[shared]["role"] != "assistant":
                raise row.error(f"{self.chosen!r} and {self.rejected!r} answer different prompts")
        prompt = self._find_prompt(row, answers[0][:shared])
        if not (isinstance(chosen, str) and isinstance(rejected, str)):
            prompt = replace(prompt, plain=False)
        texts = [message["content"] for message in prompt.messages]
        return _to_record(row, prompt, [messages[shared:] for messages in answers], texts)

    def is_bare_text(self, row: Row) -> bool:
        """Return whether the row is two plain texts, with no prompt but what they begin with."""
        answers = (read_answer(row, name) for name in (self.chosen, self.rejected))
        return not self._has_prompt(row) and all(isinstance(answer, str) for answer in answers)

    def _has_prompt(self, row: Row) -> bool:
        return any(map(row.has, self.prompt.question))

    def _find_prompt(self, row: Row, start: list[Message]) -> Conversation:
        """Return the prompt, given the messages that both answers `start` with."""
        own = self.prompt.for_row(row).read_prompt(row) if self._has_prompt(row) else []
        if any(message["role"] == "user" for message in start):  # whole conversations, which a column repeats
            has_system = start[0]["role"] == "system"
            own = [message for message in own if message["role"] == "system" and not has_system]
        elif not any(message["content"].strip() for message in own):
            raise row.error(f"there is no prompt that {self.chosen!r} and {self.rejected!r} both answer")
        is_plain = not (start or self.prompt.for_row(row).has_messages)
        return self.prompt.add_extras(Conversation([*own, *start], plain=is_plain), row)

    def _split_texts(self, row: Row, chosen: str, rejected: str) -> PreferenceRecord | None:
        """Take the whole words that two texts begin with as their prompt, and leave each an answer."""
        length = common_prefix_length([chosen.rstrip()[:-1], rejected.rstrip()[:-1]])
        if not (chosen[length : length + 1] + rejected[length : length + 1]).isspace():
            length -= len(_WORD_AND_SPACE.findall(chosen[:length][::-1])[0])
        start, answers = chosen[:length], [_as_messages(text[length:]) for text in (chosen, rejected)]
        # Other pairs for this prompt share other first words of their answers, so only sentences identify it.
        sentences = start[: max(map(start.rfind, _SENTENCE_ENDS)) + 1] or start
        return _to_record(row, to_conversation(start), answers, [sentences or chosen])


def unpack_input(row: Row) -> Row:
    """Return a row of OpenAI's format with the `messages` and `tools` of its `input` as columns."""
    given = row.fields.get("input")
    if not (isinstance(given, Mapping) and "messages" in given):
        return row
    fields = {name: value for name, value in row.fields.items() if name != "input"}
    return replace(row, fields={**{k: v for k, v in given.items() if not is_blank(v)}, **fields})


def _as_messages(answer: str | list[Message]) -> list[Message]:
    return [{"role": "assistant", "content": answer}] if isinstance(answer, str) else answer


def _to_record(
    row: Row, prompt: Conversation, answers: list[list[Message]], texts: list[str]
) -> PreferenceRecord | None:
    prompt = prompt.as_prompt()
    chosen, rejected = (replace(prompt, messages=[*prompt.messages, *messages]) for messages in answers)
    if not (has_answer(chosen) and has_answer(rejected)) or answers[0] == answers[1]:
        return None
    return PreferenceRecord(chosen, row.place, texts, rejected, len(prompt.messages))
