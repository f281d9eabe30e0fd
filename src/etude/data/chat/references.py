"""Tables of prompts or chats with the answers that count as right, of which a row may have several."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from etude.data.chat.columns import EXTRA_KEY, ChatColumns
from etude.data.chat.dataset import has_answer
from etude.data.chat.messages import Conversation, Message
from etude.data.chat.prompt_format import PromptFormat
from etude.data.io.columns import ColumnChoice, find_columns
from etude.data.io.rows import Row, as_list, format_names, is_blank, match_name
from etude.utils.logging import logger

_REFERENCES = ("references",)
SOLUTIONS = ("final_answer", "ground_truth", "solution")  # what data for GRPO calls its right answers


class Question(NamedTuple):
    """A row whose last answer is to be generated."""

    conversation: Conversation  # as `instruct` learns it, up to that answer's end
    references: list[Message]  # that answer, and any others that are right

    @property
    def prompt(self) -> Conversation:
        """The conversation before its last answer."""
        return self.conversation.until(-1)


@dataclass(frozen=True)
class ReferenceColumns:
    """Which columns of a table hold a conversation, and which hold its references."""

    chat: ChatColumns
    references: list[str]  # the completion's first, if there is one

    @classmethod
    def find(
        cls, rows: Sequence[Row], prompt: ColumnChoice, answers: ColumnChoice, prompt_format: PromptFormat
    ) -> "ReferenceColumns":
        """Find the columns as `instruct` does. The references are those chosen, or else any there are."""
        first, extras = answers._replace(columns=answers.names[:1]), ColumnChoice(None, EXTRA_KEY)
        chat = ChatColumns.find(rows, prompt, first, extras, (*_REFERENCES, *SOLUTIONS), prompt_format)
        further = find_columns(rows, answers, _REFERENCES, chat.prompt)
        names = list(dict.fromkeys(filter(None, [chat.completion, *further])))
        against = [*([] if chat.completion else ["the last answer"]), *map(repr, names)]
        read = format_names(chat.prompt + chat.extras)
        logger.info(f"Reading {read}, to score against {' and '.join(against)}")
        if unread := find_columns(rows, answers._replace(columns=None), _REFERENCES, names + chat.prompt):
            logger.info(f"{unread[0]!r} is not read. Another {answers.key} would add it")
        return cls(replace(chat, extras=[name for name in chat.extras if name not in names]), names)

    def question(self, row: Row) -> Question | None:
        """Read a row, or return None if it has no answer."""
        answered = [
            replace(self.chat, completion=name).conversation(replace(row, fields=row.fields | {name: cell}))
            for name in self.references
            if name == self.chat.completion or row.has(name)
            for cell in split_references(row, name)
        ]
        if self.chat.completion is None:
            own = self.chat.conversation(row)
            if not answered or own.messages[-1]["role"] == "assistant":
                answered.insert(0, own)
        whole = [each.until(each.answers[-1] + 1) for each in answered if has_answer(each)]
        return Question(whole[0], [each.messages[-1] for each in whole]) if whole else None


def split_references(row: Row, column: str) -> list[Any]:
    """Return the references in a cell. A list of messages is one, and so is most text that spells a list."""
    value = row.value(column)
    # Elsewhere such text is the answer itself, as when a model is to write JSON.
    items = as_list(value) if isinstance(value, list) or match_name(_REFERENCES, column) else None
    cells = [value] if items is None or any(isinstance(item, dict) for item in items) else items
    # A table makes 7 into 7.0 if another of the column's numbers is a fraction, or is missing.
    cells = [*cells, *(int(cell) for cell in cells if isinstance(cell, float) and cell.is_integer())]
    return [cell for cell in cells if not is_blank(cell)]
