"""Rows of instructions: a prompt and its completion, or the messages of a chat.

Tables in which each row is a prompt with its completion, or a conversation.

A file of prompts.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

from etude.config.settings import Settings
from etude.data.chat.encode import already_templated, is_chat_model, ready_for_chat, stopping_at
from etude.data.chat.messages import (
    REASONING_FIELDS,
    Conversation,
    Message,
    has_reasoning,
    parsed,
    read_message,
)
from etude.data.chat.template import ChatTemplate
from etude.data.io.columns import Asked, unclear, usual_columns
from etude.data.io.rows import Row, as_list, brief, is_blank, listed, plain_name, spelled_in
from etude.data.io.tables import is_table, read_table
from etude.data.io.text_files import numbered_lines, open_text
from etude.data.labelled.dataset import RowFiles
from etude.data.text.encode import SpelledTokens
from etude.data.text.tokenizer import Tokenizer
from etude.errors import ConfigError, DataError

_SYSTEM = ("system", "system_prompt")
_MESSAGES = ("messages", "conversations", "conversation")
_PROMPTS = (
    *("prompt", "instruction input", "instruction context", "instruction", "context question", "question"),
    *("input", "query"),
)
_COMPLETIONS = ("completion", "response", "output", "answer", "target")
_TOOLS = ("tools", "functions")
_MEDIA = ("image", "images", "video", "videos", "audio", "audios")
_DESIRABLE = "label"  # true or false, in preference data that has one answer a row
_EXTRAS = (
    *(*_SYSTEM, "system_message", "history", *_TOOLS, "documents", "chat_template_kwargs"),
    *(*REASONING_FIELDS, *_MEDIA, _DESIRABLE),
)
_SWITCH_WORDS = ("", "on", "off", "true", "false", "yes", "no", "none", "low", "medium", "high")
EXTRA_KEY = "objective.extra_column"


@dataclass(frozen=True)
class DialogueColumns:
    prompt: list[str]  # joined by blank lines; or the one with all of the messages
    completion: str | None
    of_messages: bool
    extras: list[str]  # the others that belong to the conversation, each known by its name

    @classmethod
    def find(cls, rows: Sequence[Row], prompt: Asked, completion: Asked, extras: Asked) -> "DialogueColumns":
        columns = cls.of_prompts(rows, prompt)
        whole = plain_name(columns.prompt[0]) in _MESSAGES and any(map(columns._ends_with_answer, rows))
        answers = usual_columns(rows, completion, () if whole else _COMPLETIONS, columns.prompt)
        if len(answers) > 1 or not (answers or columns.of_messages):
            raise unclear(rows[0], "the completion", f"{completion.key} to one")
        chosen = columns.extras if extras.columns is None else usual_columns(rows, extras, ())
        if unknown := [name for name in chosen if not spelled_in(_EXTRAS, name)]:
            raise ConfigError(f"{extras.key} knows {listed(_EXTRAS, 20)}, but not {unknown[0]!r}.")
        chosen = [name for name in chosen if name not in answers]
        return replace(columns, completion=answers[0] if answers else None, extras=chosen)

    @classmethod
    def of_prompts(cls, rows: Sequence[Row], prompt: Asked, also: Sequence[str] = ()) -> "DialogueColumns":
        if not (found := usual_columns(rows, prompt, (*_MESSAGES, *_PROMPTS, *also))):
            raise unclear(rows[0], "the prompt or the messages", prompt.key)
        items = as_list(rows[0].value(found[0])) if rows[0].has(found[0]) else None
        of_messages = plain_name(found[0]) in _MESSAGES or bool(items and isinstance(items[0], dict))
        system = [] if prompt.names or of_messages else usual_columns(rows, prompt, _SYSTEM)
        names = dict.fromkeys(name for row in rows for name in row.fields)
        extras = [name for name in names if spelled_in(_EXTRAS, name) and name not in (*system, *found)]
        extras = [name for name in extras if not _is_namesake(rows, name)]
        return cls([*system, *found], None, of_messages, extras)

    def conversation(self, row: Row) -> Conversation:
        prompt, completion = self._prompt(row), self._completion(row)
        if self.of_messages and completion:  # only the completion is asked for
            prompt = [{**each, "weight": 0} if each["role"] == "assistant" else each for each in prompt]
        conversation = Conversation(prompt + completion, plain=not self.of_messages and len(completion) < 2)
        for name in self.extras:
            if row.has(name) and not _is_empty(row.value(name)):
                try:
                    conversation = _with_extra(conversation, row, name)
                except DataError as error:
                    raise DataError(
                        f"{error} Remove that column, or train with an {EXTRA_KEY} that omits it."
                    ) from None
        return conversation

    def texts(self, row: Row) -> list[str]:
        """What the prompt and the completion say, as the file has it. Equal rows stay in one split."""
        if not self.of_messages:
            return [message["content"] for message in self._prompt(row) + self._completion(row)]
        items = row.items(self.prompt[0])
        contents = (item.get("content", item.get("value")) for item in items + self._completion(row))
        return [
            row.as_text(each, "content") if isinstance(each, str | None) else str(each) for each in contents
        ]

    def _prompt(self, row: Row) -> list[Message]:
        if self.of_messages:
            return messages_in(row, self.prompt[0])
        present = [name for name in self.prompt if row.has(name)] or self.prompt
        system = [row.text(name) for name in present if spelled_in(_SYSTEM, name) and row.text(name)]
        parts = [row.text(name) for name in present if not spelled_in(_SYSTEM, name)]
        messages: list[Message] = [{"role": "system", "content": text} for text in system]
        return [*messages, {"role": "user", "content": "\n\n".join(filter(None, parts))}]

    def _completion(self, row: Row) -> list[Message]:
        if self.completion is None:
            return []
        value = row.value(self.completion)
        items = as_list(value) if self.of_messages else None
        if items and all(isinstance(item, Mapping) and {"role", "from"} & item.keys() for item in items):
            return messages_in(row, self.completion)
        text = str(value) if isinstance(value, int | float) else row.text(self.completion)
        return [{"role": "assistant", "content": text}]

    def _ends_with_answer(self, row: Row) -> bool:
        return self._prompt(row)[-1]["role"] == "assistant"


def messages_in(row: Row, column: str) -> list[Message]:
    if not (items := row.items(column)):
        raise row.error(f"{column!r} has no messages")
    return [read_message(item, row) for item in items]


def _is_namesake(rows: Sequence[Row], column: str) -> bool:
    """Whether a column has only the name of a part: a `reasoning` that says how much, or a row's class."""
    values = (row.fields.get(column) for row in rows)
    if plain_name(column) == _DESIRABLE:
        return not all(str(value).lower() in ("true", "false") for value in values)
    return bool(spelled_in(REASONING_FIELDS, column)) and not any(
        isinstance(value, str) and value.strip().lower() not in _SWITCH_WORDS for value in values
    )


def _is_empty(value: Any) -> bool:
    return is_blank(value) or value in ([], {}, "[]", "{}")


def _with_extra(conversation: Conversation, row: Row, column: str) -> Conversation:
    kind, messages = spelled_in(_EXTRAS, column), conversation.messages
    if kind in _MEDIA:
        raise row.error(f"{column!r} is not text, and the model reads only text")
    if kind == _DESIRABLE:
        if messages[-1]["role"] == "assistant" and str(row.value(column)).lower() == "false":
            raise row.error(f"{column!r} is false, which marks an answer to avoid. Leave such rows out")
        return conversation
    if kind in (*_SYSTEM, "system_message"):
        system = {"role": "system", "content": row.text(column)}
        return conversation if messages[0] == system else replace(conversation, messages=[system, *messages])
    conversation = replace(conversation, plain=False)
    if kind == "history":
        start = next(
            (index for index, each in enumerate(messages) if each["role"] != "system"), len(messages)
        )
        return replace(conversation, messages=[*messages[:start], *_history(row, column), *messages[start:]])
    if kind in REASONING_FIELDS:
        if messages[-1]["role"] != "assistant":  # a prompt alone, which stops before the reasoning
            return conversation
        answer, reasoning = messages[-1], row.text(column)
        if has_reasoning(answer):
            if reasoning.strip() in answer.get("reasoning_content", answer["content"]):
                return conversation
            raise row.error(f"the answer has reasoning of its own, and {column!r} has another")
        return conversation.until(-1).then({**answer, "reasoning_content": reasoning})
    if kind in _TOOLS:
        return replace(conversation, tools=conversation.tools + _tools(row, column))
    value = parsed(row.value(column), repr(column), row)
    options = {"documents": _documents(value, row)} if kind == "documents" else value
    if not isinstance(options, Mapping):
        raise row.error(f"{column!r} should be a JSON object, not {brief(value)}")
    return replace(conversation, options={**conversation.options, **options})


def _history(row: Row, column: str) -> list[Message]:
    """Alpaca's pairs of a question and its answer, or messages."""
    messages: list[Message] = []
    for item in row.items(column):
        if isinstance(item, list | tuple) and len(item) == 2:
            texts = (row.as_text(text, column) for text in item)
            messages += [
                {"role": r, "content": text} for r, text in zip(("user", "assistant"), texts, strict=True)
            ]
        else:
            messages.append(read_message(item, row))
    return messages


def _tools(row: Row, column: str) -> list[Any]:
    value = row.value(column)
    value = parsed(as_list(value) or value, repr(column), row)
    tools = [parsed(tool, "a tool", row) for tool in (value if isinstance(value, list) else [value])]
    for tool in tools:
        function = tool.get("function", tool) if isinstance(tool, Mapping) else None
        if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
            raise row.error(f"a tool is a JSON schema with a name, unlike {brief(tool)}")
    return tools


def _documents(value: Any, row: Row) -> list[Any]:
    documents = [{"text": each} if isinstance(each, str) else each for each in as_list(value) or [value]]
    if not all(isinstance(each, Mapping) and isinstance(each.get("text"), str) for each in documents):
        raise row.error(f"each of the documents has a text, unlike {brief(value)}")
    return documents


class Dialogue(NamedTuple):
    conversation: Conversation
    place: str
    texts: list[str]  # by which rows are grouped for splitting


class DialogueFiles(RowFiles[Dialogue]):
    _dialogues: list[Dialogue]  # of every split, once the rows are read

    def fitted(self, tokenizer: Tokenizer) -> Tokenizer:
        """It also records whether the run uses the template, which for plain rows depends on the model."""
        chat, spelled = self.found_settings().get("objective.chat"), SpelledTokens(tokenizer)
        plain = [dialogue for dialogue in self._dialogues if dialogue.conversation.plain]
        # A template wrote the rows already if most look so. A few only quote its markers.
        prompts = (dialogue.conversation.until(-1).text for dialogue in plain)
        opened = list(compress(plain, already_templated(tokenizer, prompts)))
        ends = Counter(spelled.ending(dialogue.conversation.messages[-1]["content"]) for dialogue in plain)
        end = max(ends, key=ends.__getitem__, default=None)
        written = len(opened) > len(self._dialogues) / 2
        if chat and written:
            raise DataError(
                f"{opened[0].place}: the prompt has a chat template's markers, so a template has written it "
                "already. Set objective.chat=false."
            )
        if chat is None and not written and is_chat_model(tokenizer):
            self._observer.note(
                "The model is tuned on chat, so each prompt is a user's message; "
                "objective.chat=false joins prompt and completion as they are"
            )
            chat = True
        if chat:
            return self._allowing_reasoning(ready_for_chat(tokenizer))
        if end or tokenizer.settings.get("chat_template"):  # the completions' own end must stop generation
            return stopping_at(tokenizer, end, chat=False)
        return tokenizer

    def _allowing_reasoning(self, tokenizer: Tokenizer) -> Tokenizer:
        """A prompt that closes the reasoning would never let the model write what these rows teach."""
        conversations = (dialogue.conversation for dialogue in self._dialogues)
        if not any(has_reasoning(each.messages[index]) for each in conversations for index in each.answers):
            return tokenizer
        if (source := ChatTemplate(tokenizer).reasoning_by_default()) is None:
            return tokenizer
        self._observer.note("The answers have reasoning, so the model's chat template turns it on by default")
        return tokenizer.with_settings(chat_template=source)

    def _interpret(self, rows: Sequence[Row], given: int) -> tuple[list[Dialogue | None], Settings]:
        # A run whose stored options lack the key read no such column.
        extras = Asked(self._options.get("extra_column", []), EXTRA_KEY)
        columns = DialogueColumns.find(rows, self._text, self._label, extras)
        dialogues = [Dialogue(columns.conversation(row), row.place, columns.texts(row)) for row in rows]
        structured = next((each for each in dialogues if not each.conversation.plain), None)
        chat = self._options["chat"]
        if structured and chat is False:
            if columns.of_messages:
                raise ConfigError(f"objective.chat=false, but {columns.prompt[0]!r} holds messages.")
            raise ConfigError(
                f"objective.chat=false, but {structured.place} has {listed(columns.extras)}, which only a "
                f"chat template can write. {EXTRA_KEY}=[] trains without."
            )
        chat = True if structured else chat
        what = repr(columns.completion) if columns.completion else "the assistant's turns"
        how = ", through the chat template" if chat else ""
        self._observer.note(f"Reading {listed(columns.prompt + columns.extras)} to predict {what}{how}")
        found: Settings = {
            "data.text_column": columns.prompt,
            "data.label_column": columns.completion,
            EXTRA_KEY: columns.extras,
            "objective.chat": chat,
        }
        usable = [each if _has_answer(each.conversation) else None for each in dialogues]
        self._dialogues = [each for each in usable if each]
        return usable, found

    def _texts(self, record: Dialogue) -> Sequence[str]:
        return record.texts


def _has_answer(conversation: Conversation) -> bool:
    """A field beside the role and the content is a tool call, reasoning, or one of the template's own."""
    answers = (conversation.messages[index] for index in conversation.answers)
    return any(answer["content"].strip() or len(answer) > 2 for answer in answers)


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
