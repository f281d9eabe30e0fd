"""Tables in which each row is a prompt with its completion, or a conversation."""

from collections.abc import Sequence
from typing import NamedTuple

from etude.config.keys import Settings
from etude.data.chat import Message, ready_for_chat
from etude.data.dialogues import DialogueColumns
from etude.data.row_files import RowFiles
from etude.data.rows import Row, listed
from etude.data.tokenizer import Tokenizer
from etude.errors import ConfigError


class Dialogue(NamedTuple):
    messages: list[Message]
    place: str


class DialogueFiles(RowFiles[Dialogue]):
    def fitted(self, tokenizer: Tokenizer) -> Tokenizer:
        return ready_for_chat(tokenizer) if self.found_settings()["objective.chat"] else tokenizer

    def _interpret(self, rows: Sequence[Row], given: int) -> tuple[list[Dialogue | None], Settings]:
        columns = DialogueColumns.find(rows, self._text, self._label)
        chat = columns.of_messages if self._options["chat"] is None else self._options["chat"]
        if columns.of_messages and not chat:
            raise ConfigError(f"objective.chat=false, but {columns.prompt[0]!r} holds messages.")
        what = (
            f"to predict {columns.completion!r}" if columns.completion else "to predict the assistant's turns"
        )
        self._observer.note(f"Reading {listed(columns.prompt)} {what}" + ", through the chat template" * chat)
        records = [Dialogue(columns.dialogue(row), row.place) for row in rows]
        found = {
            "data.text_column": columns.prompt,
            "data.label_column": columns.completion,
            "objective.chat": chat,
        }
        return [record if _has_answer(record.messages) else None for record in records], found

    def _texts(self, record: Dialogue) -> Sequence[str]:
        return [message["content"] for message in record.messages]


def _has_answer(messages: Sequence[Message]) -> bool:
    return any(m["role"] == "assistant" and (m["content"].strip() or len(m) > 2) for m in messages[1:])
