"""Rows of instructions: a prompt and its completion, or the messages of a chat."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from etude.data.chat import Message
from etude.data.columns import Asked, unclear, usual_columns
from etude.data.rows import Row, as_list, brief, plain_name, spelled_in

_SYSTEM = ("system", "system_prompt")
_MESSAGES = ("messages", "conversations", "conversation")
_PROMPTS = (
    *("prompt", "instruction input", "instruction context", "instruction", "context question", "question"),
    *("input", "query"),
)
_COMPLETIONS = ("completion", "response", "output", "answer", "target")
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}


@dataclass(frozen=True)
class DialogueColumns:
    prompt: list[str]  # joined by blank lines; or the one with all of the messages
    completion: str | None
    of_messages: bool

    @classmethod
    def find(cls, rows: Sequence[Row], prompt: Asked, completion: Asked) -> "DialogueColumns":
        columns = cls.of_prompts(rows, prompt)
        whole = plain_name(columns.prompt[0]) in _MESSAGES
        answers = usual_columns(rows, completion, () if whole else _COMPLETIONS, columns.prompt)
        if len(answers) > 1 or not (answers or columns.of_messages):
            raise unclear(rows[0], "the completion", f"{completion.key} to one")
        return replace(columns, completion=answers[0] if answers else None)

    @classmethod
    def of_prompts(cls, rows: Sequence[Row], prompt: Asked, also: Sequence[str] = ()) -> "DialogueColumns":
        if not (found := usual_columns(rows, prompt, (*_MESSAGES, *_PROMPTS, *also))):
            raise unclear(rows[0], "the prompt or the messages", prompt.key)
        items = as_list(rows[0].value(found[0])) if rows[0].has(found[0]) else None
        of_messages = plain_name(found[0]) in _MESSAGES or bool(items and isinstance(items[0], dict))
        system = [] if prompt.names or of_messages else usual_columns(rows, prompt, _SYSTEM)
        return cls([*system, *found], None, of_messages)

    def dialogue(self, row: Row) -> list[Message]:
        if self.of_messages:
            messages = messages_in(row, self.prompt[0])
        else:
            present = [name for name in self.prompt if row.has(name)] or self.prompt
            system = [row.text(name) for name in present if spelled_in(_SYSTEM, name) and row.text(name)]
            parts = [row.text(name) for name in present if not spelled_in(_SYSTEM, name)]
            messages = [{"role": "system", "content": text} for text in system]
            messages.append({"role": "user", "content": "\n\n".join(filter(None, parts))})
        if self.completion is None:
            return messages
        value = row.value(self.completion)
        if self.of_messages and as_list(value) is not None:
            return messages + messages_in(row, self.completion)
        text = str(value) if isinstance(value, int | float) else row.text(self.completion)
        return [*messages, {"role": "assistant", "content": text}]


def as_plain_prompt(messages: Sequence[Message]) -> str:
    return "\n\n".join(message["content"] for message in messages)


def messages_in(row: Row, column: str) -> list[Message]:
    if not (items := row.items(column)):
        raise row.error(f"{column!r} has no messages")
    return [_message(item, row) for item in items]


def _message(item: Any, row: Row) -> Message:
    """As OpenAI or ShareGPT writes one."""
    role = item.get("role", item.get("from")) if isinstance(item, dict) else None
    if not isinstance(role, str) or not {"content", "value"} & item.keys():
        raise row.error(f"a message has a role and a content, unlike {brief(item)}")
    role, content = role.strip().lower(), row.as_text(item.get("content", item.get("value")), "content")
    others = {
        name: value for name, value in item.items() if value is not None and name not in ("from", "value")
    }
    return others | {"role": _ROLES.get(role, role), "content": content}
