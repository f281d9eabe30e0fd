"""Preference data, where each row has a prompt, a chosen answer and a rejected one.

An answer is a text or a list of messages. The prompt may have columns of its own, or be what the two answers
begin with, or both. OpenAI's format keeps it under `input`, with its tools.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress, takewhile
from operator import eq

from etude.config.settings import Settings
from etude.data.chat.columns import EXTRA_KEY, PAIRED_ANSWERS, ChatColumns, read_answer
from etude.data.chat.dataset import ChatRecord, ConversationBuilder, has_answer
from etude.data.chat.messages import Conversation, Message, parse_json_cell, read_message, to_conversation
from etude.data.chat.prompt_format import NO_FORMAT, PromptFormat
from etude.data.io.columns import ColumnChoice, find_columns, unclear_column_error
from etude.data.io.rows import Row, as_list, format_names, is_blank, quote_value
from etude.errors import DataError
from etude.utils.logging import logger
from etude.utils.sequences import common_prefix_length

# The start of a message or a list of them, as JSON or Python writes it.
_MESSAGE_TEXT = re.compile(r"""\s*\[?\s*\{\s*['"](role|from|content|value)['"]\s*:""")
_SPEAKER = re.compile(r"""['"](role|from)['"]\s*:\s*['"](system|user|human|assistant|gpt)['"]""")
UNUSABLE = "two equal answers or an empty one"  # what a row has that is no pair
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

    _unusable_reason = UNUSABLE

    def _interpret(self, rows: Sequence[Row], given: int) -> tuple[list[PreferenceRecord | None], Settings]:
        rows = list(map(unpack_input, rows))
        extras = ColumnChoice(self._options["extra_column"], EXTRA_KEY)
        columns = PreferenceColumns.find(rows, self._text, self._label, extras, self._choose_format(rows))
        records = [columns.read(row) for row in rows]
        self._records = [record for record in records if record]
        chat = self._choose_chat(self._records, columns.prompt)
        if bare := next(filter(columns.is_bare_text, compress(rows, records)), None):
            if chat:
                raise bare_text_error(bare)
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

    def _warn_of_unread_texts(self, rows: Sequence[Row], settings: Settings) -> None:
        # A column of `messages` that is not read is a copy of the chosen conversation.
        super()._warn_of_unread_texts(list(map(unpack_input, rows)), settings | {"copied_column": "messages"})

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
        cls,
        rows: Sequence[Row],
        prompt: ColumnChoice,
        answers: ColumnChoice,
        extras: ColumnChoice,
        prompt_format: PromptFormat = NO_FORMAT,
    ) -> "PreferenceColumns":
        """Find the columns that the user chose, or else those with standard names."""
        found = find_columns(rows, answers, PAIRED_ANSWERS)
        if len(found) != 2:
            remedy = f"{answers.key} to those two, the chosen one first"
            raise unclear_column_error(rows[0], "the chosen and the rejected answer", remedy)
        if any(message["role"] == "user" for message in _as_messages(_read_answer(rows[0], found[0]))):
            prompt = prompt.with_default(["prompt"], rows[0])  # and not `messages`, a copy of the chosen one
        columns = ChatColumns.find_for_prompts(rows, prompt, required=False, prompt_format=prompt_format)
        return cls(columns.with_extras(rows, extras, found).without_answer_extras(), *found)

    def read(self, row: Row) -> PreferenceRecord | None:
        """Read a row as a pair, or return None if its answers are equal or one is empty."""
        chosen, rejected = (_read_answer(row, name) for name in (self.chosen, self.rejected))
        if chosen == rejected or is_blank(chosen) or is_blank(rejected):
            return None
        are_texts = isinstance(chosen, str) and isinstance(rejected, str)
        if are_texts and not self.prompt.question:
            return self._split_texts(row, str(chosen), str(rejected))
        answers = [_as_messages(each) for each in (chosen, rejected)]
        # What both do before they differ, such as calling a tool, is a prompt to the rest.
        shared = len(list(takewhile(bool, map(eq, answers[0][:-1], answers[1][:-1]))))
        for name, messages in zip((self.chosen, self.rejected), answers, strict=True):
            if messages[-1]["role"] != "assistant":
                raise row.error(f"{name!r} should end in an assistant's message")
            if messages[shared]["role"] != "assistant":
                raise row.error(f"{self.chosen!r} and {self.rejected!r} answer different prompts")
        messages = self._read_prompt(row, answers[0][:shared], answers[0][-1])
        prompt = Conversation(messages, plain=are_texts and not self.prompt.for_row(row).has_messages)
        prompt = self.prompt.add_extras(prompt, row)
        texts = self.prompt.prompt_format.own_texts(prompt.messages)
        return _to_record(row, prompt, [messages[shared:] for messages in answers], texts)

    def is_bare_text(self, row: Row) -> bool:
        """Return whether the row is two plain texts, in a table that has no column for their prompt."""
        answers = (_read_answer(row, name) for name in (self.chosen, self.rejected))
        return not self.prompt.question and all(isinstance(answer, str) for answer in answers)

    def _read_prompt(self, row: Row, start: list[Message], chosen: Message) -> list[Message]:
        """Return the prompt, given what both answers `start` with, and the `chosen` one's last message."""
        columns = self.prompt.for_row(row)
        given = [name for name in columns.question if row.has(name)]
        own = columns.read_prompt(row) if given else []
        if (
            given
            and not (columns.has_messages or columns.fills_pattern)
            and _spells_messages(row.text(given[0]))
        ):
            raise _unparsed_error(row, given[0])
        if own[-1:] == [chosen]:  # the column has the whole chosen conversation
            own = own[:-1]
        speakers = [message["role"] for message in start if message["role"] != "system"]
        if speakers[:1] == ["user"] and not (own and own[-1]["role"] == "assistant"):
            # The answers are whole conversations, so the prompt's own columns only repeat a part of them.
            own = [each for each in own if each["role"] == "system" and start[0]["role"] != "system"]
        messages = [*own, *start]
        if not any(message["content"].strip() for message in messages):
            raise row.error(f"there is no prompt that {self.chosen!r} and {self.rejected!r} both answer")
        if not start and own[-1]["role"] == "assistant":
            raise row.error("the prompt ends in an assistant's message, so there is nothing to answer")
        return messages

    def _split_texts(self, row: Row, chosen: str, rejected: str) -> PreferenceRecord | None:
        """Take the whole words that two texts begin with as their prompt, and leave each an answer."""
        length = common_prefix_length([chosen.rstrip()[:-1], rejected.rstrip()[:-1]])
        if not (chosen[length : length + 1] + rejected[length : length + 1]).isspace():
            length -= len(_WORD_AND_SPACE.findall(chosen[:length][::-1])[0])
        start, answers = chosen[:length], [_as_messages(text[length:]) for text in (chosen, rejected)]
        # Other pairs for this prompt share other first words of their answers, so only sentences identify it.
        sentences = start[: max(map(start.rfind, _SENTENCE_ENDS)) + 1] or start
        prompt = self.prompt.add_extras(to_conversation(start), row)
        return _to_record(row, prompt, answers, [sentences or chosen])


def unpack_input(row: Row) -> Row:
    """Return a row of OpenAI's format with the `messages` and `tools` of its `input` as columns."""
    given = row.fields.get("input")
    if isinstance(given, str) and row.has("preferred_output"):
        given = parse_json_cell(given, "'input'", row)
    if not (isinstance(given, Mapping) and "messages" in given):
        return row
    fields = {name: value for name, value in row.fields.items() if name != "input"}
    return replace(row, fields={**{k: v for k, v in given.items() if not is_blank(v)}, **fields})


def bare_text_error(row: Row) -> DataError:
    """Return the error for a row that `is_bare_text`, where a chat template is to write it."""
    return row.error(
        "it has two plain texts and no prompt, so a chat template cannot tell what the user said. Give the "
        "prompt a column, or keep such rows apart and read them without the template"
    )


def _read_answer(row: Row, column: str) -> str | list[Message]:
    """Read an answer. Messages that a cell spells out are never taken for the answer's text."""
    answer = [] if row.value(column) in ([], "[]") else read_answer(row, column)
    if not (isinstance(answer, str) and _spells_messages(answer)):
        return answer or ""
    if items := as_list(f"[{answer}]"):
        return [read_message(item, row) for item in items]
    raise _unparsed_error(row, column)


def _spells_messages(text: str) -> bool:
    return bool(_MESSAGE_TEXT.match(text) and _SPEAKER.search(text))


def _unparsed_error(row: Row, column: str) -> DataError:
    cell = quote_value(row.value(column))
    return row.error(f"{column!r} looks like messages, but is not a valid JSON list of them: {cell}")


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
