"""Finding the columns of a table that make up a conversation, and reading a row through them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from etude.data.chat.messages import (
    REASONING_FIELDS,
    Conversation,
    Message,
    has_reasoning,
    parse_json_cell,
    read_message,
)
from etude.data.chat.prompt_format import NO_FORMAT, PromptFormat
from etude.data.io.columns import ColumnChoice, find_columns, unclear_column_error
from etude.data.io.rows import Row, as_list, format_names, is_blank, match_name, normalize_name, quote_value
from etude.errors import ConfigError, DataError

# The standard names of columns. Names with a space between them are columns that go together.
_SYSTEM = ("system", "system_prompt")
_MESSAGES = ("messages", "conversations", "conversation")
_PROMPTS = (
    *("prompt", "instruction input", "instruction context", "instruction", "context question", "question"),
    *("input", "query"),
)
_COMPLETIONS = ("completion", "response", "output", "answer", "target", "summary")
PAIRED_ANSWERS = (  # of preference data: the chosen answer's column, and then the rejected one's
    *("chosen rejected", "preferred_output non_preferred_output", "chosen_response rejected_response"),
    *("response_chosen response_rejected", "response_j response_k"),
)
_TOOLS = ("tools", "functions")
_MEDIA = ("image", "images", "video", "videos", "audio", "audios")
_DESIRABLE = "label"  # true or false, in preference data that has one answer a row
_EXTRAS = (
    *(*_SYSTEM, "system_message", "history", *_TOOLS, "documents", "chat_template_kwargs"),
    *(*REASONING_FIELDS, *_MEDIA, _DESIRABLE),
)
_SWITCH_WORDS = ("", "on", "off", "true", "false", "yes", "no", "none", "low", "medium", "high")
EXTRA_KEY, PATTERN_KEY = "objective.extra_column", "objective.pattern"


@dataclass(frozen=True)
class ChatColumns:
    """Which columns of a table make up a conversation."""

    prompt: list[str]  # columns to join with blank lines, or the one column of messages
    completion: str | None
    has_messages: bool
    extras: list[str]  # other columns of the conversation, such as `tools`, each known by its name
    prompt_format: PromptFormat = NO_FORMAT
    fills_pattern: bool = False  # whether `prompt` has the pattern's own columns

    @classmethod
    def find(
        cls,
        rows: Sequence[Row],
        prompt: ColumnChoice,
        completion: ColumnChoice,
        extras: ColumnChoice,
        also: Sequence[str] = (),
        prompt_format: PromptFormat = NO_FORMAT,
    ) -> "ChatColumns":
        """Find the columns of training data: those that the user chose, or else those with standard names.

        `also` gives further names that the completion's may have.
        """
        columns = cls.find_for_prompts(rows, prompt, prompt_format=prompt_format)
        whole = normalize_name(columns.prompt[0]) in _MESSAGES and any(map(columns._ends_with_answer, rows))
        answers = find_columns(rows, completion, () if whole else (*_COMPLETIONS, *also), columns.prompt)
        if columns.fills_pattern and not answers:  # then the only other column will do
            answers = [name for name in rows[0].fields if name not in (*columns.prompt, *columns.extras)]
        if len(answers) > 1 or not (answers or columns.has_messages):
            raise unclear_column_error(rows[0], "the completion", f"{completion.key} to one")
        completing = replace(columns, completion=answers[0] if answers else None)
        return completing.with_extras(rows, extras, answers)

    @classmethod
    def find_for_prompts(
        cls,
        rows: Sequence[Row],
        prompt: ColumnChoice,
        also: Sequence[str] = (),
        required: bool = True,
        prompt_format: PromptFormat = NO_FORMAT,
    ) -> "ChatColumns":
        """Find every column but the completion. `also` gives further names that a prompt's may have."""
        in_pattern = list(map(normalize_name, prompt_format.columns))
        fills = prompt_format.fits(rows) and list(map(normalize_name, prompt.names)) in ([], in_pattern)
        prompt = prompt._replace(columns=prompt_format.columns) if fills else prompt
        # Only a column that is plainly a prompt stands in for the pattern's, which may just be misspelled.
        found = find_columns(rows, prompt, (*_MESSAGES, *(["prompt"] if in_pattern else [*_PROMPTS, *also])))
        if required and not found:
            wanted = f"the pattern's {format_names(prompt_format.columns)}" if in_pattern else "the messages"
            raise unclear_column_error(rows[0], f"the prompt or {wanted}", prompt.key)
        has_messages = bool(found) and not fills and _holds_messages(rows[0], found[0])
        system = [] if prompt.names or has_messages or not found else find_columns(rows, prompt, _SYSTEM)
        names = dict.fromkeys(name for row in rows for name in row.fields)
        extras = [name for name in names if match_name(_EXTRAS, name) and name not in (*system, *found)]
        extras = [name for name in extras if not _only_shares_name(rows, name)]
        return cls([*system, *found], None, has_messages, extras, prompt_format, fills)

    def with_extras(self, rows: Sequence[Row], extras: ColumnChoice, taken: Sequence[str]) -> "ChatColumns":
        """Return the columns with the extras that the user chose, if any, and without those `taken`."""
        chosen = self.extras if extras.columns is None else find_columns(rows, extras, ())
        if unknown := [name for name in chosen if not match_name(_EXTRAS, name)]:
            raise ConfigError(f"{extras.key} knows {format_names(_EXTRAS, 20)}, but not {unknown[0]!r}.")
        return replace(self, extras=[name for name in chosen if name not in taken])

    def without_answer_extras(self) -> "ChatColumns":
        """Return the columns without the extras that belong to one answer, such as its reasoning."""
        of_answers = (*REASONING_FIELDS, _DESIRABLE)
        return replace(self, extras=[name for name in self.extras if not match_name(of_answers, name)])

    @property
    def question(self) -> list[str]:
        """The prompt's columns but for its system message."""
        return [name for name in self.prompt if not match_name(_SYSTEM, name)]

    def for_row(self, row: Row) -> "ChatColumns":
        """Return the columns for a row of a table in which some prompts are texts, and others messages."""
        has_messages = (
            len(self.prompt) == 1 and not self.fills_pattern and _holds_messages(row, self.prompt[0])
        )
        return replace(self, has_messages=has_messages)

    def conversation(self, row: Row) -> Conversation:
        """Read a row as a conversation."""
        prompt, completion = Conversation(self.read_prompt(row)), self._completion(row)
        if self.has_messages and completion:  # only the completion is learned
            prompt = prompt.as_prompt()
        is_plain = not self.has_messages and len(completion) < 2
        return self.add_extras(Conversation(prompt.messages + completion, plain=is_plain), row)

    def add_extras(self, conversation: Conversation, row: Row) -> Conversation:
        """Return the conversation with what the row's extra columns hold, and then the system prompt."""
        for name in self.extras:
            if row.has(name) and not _is_empty(row.value(name)):
                try:
                    conversation = _with_extra(conversation, row, name)
                except DataError as error:
                    remedy = f"Remove that column, or train with an {EXTRA_KEY} that omits it."
                    raise DataError(f"{error} {remedy}") from None
        return self.prompt_format.with_system(conversation)

    def texts(self, row: Row) -> list[str]:
        """Return what the prompt and completion say, as the file has it. Equal rows stay in one split."""
        if not self.has_messages:
            return self.prompt_format.own_texts(self.read_prompt(row) + self._completion(row))
        items = row.items(self.prompt[0])
        contents = (item.get("content", item.get("value")) for item in items + self._completion(row))
        return [
            row.as_text(each, "content") if isinstance(each, str | None) else str(each) for each in contents
        ]

    def read_prompt(self, row: Row) -> list[Message]:
        """Read the prompt's own columns as messages."""
        if self.has_messages:
            return _read_messages(row, self.prompt[0])
        if self.fills_pattern:
            return [{"role": "user", "content": self.prompt_format.fill(row)}]
        present = [name for name in self.prompt if row.has(name)] or self.prompt
        system = [row.text(name) for name in present if match_name(_SYSTEM, name) and row.text(name)]
        parts = [row.text(name) for name in present if not match_name(_SYSTEM, name)]
        messages: list[Message] = [{"role": "system", "content": text} for text in system]
        return [
            *messages,
            {"role": "user", "content": self.prompt_format.wrap("\n\n".join(filter(None, parts)))},
        ]

    def _completion(self, row: Row) -> list[Message]:
        if self.completion is None:
            return []
        answer = (
            read_answer(row, self.completion)
            if self.has_messages
            else row.as_answer(row.value(self.completion), self.completion)
        )
        return [{"role": "assistant", "content": answer}] if isinstance(answer, str) else answer

    def _ends_with_answer(self, row: Row) -> bool:
        return self.read_prompt(row)[-1]["role"] == "assistant"


def read_answer(row: Row, column: str) -> str | list[Message]:
    """Read a cell that holds an answer: a text, a message, or a list of messages."""
    messages = find_messages(row.value(column))
    return (
        [read_message(item, row) for item in messages]
        if messages
        else row.as_answer(row.value(column), column)
    )


def find_messages(value: Any) -> list[Any]:
    """Return the message or messages that a cell holds or spells, or none if it is anything else."""
    items = [value] if isinstance(value, Mapping) else as_list(value) or []
    return (
        items if all(isinstance(item, Mapping) and {"role", "from"} & item.keys() for item in items) else []
    )


def is_chat_column(name: str) -> bool:
    """Return whether a column's name says that it holds whole conversations, with their answers."""
    return normalize_name(name) in _MESSAGES


def _holds_messages(row: Row, column: str) -> bool:
    items = as_list(row.value(column)) if row.has(column) else None
    return normalize_name(column) in _MESSAGES or bool(items and isinstance(items[0], dict))


def _read_messages(row: Row, column: str) -> list[Message]:
    items = row.items(column)
    if not items:
        raise row.error(f"{column!r} has no messages")
    return [read_message(item, row) for item in items]


def _only_shares_name(rows: Sequence[Row], column: str) -> bool:
    """Return whether a column only has an extra's name: a `reasoning` that says how much, or a `label`."""
    values = (row.fields.get(column) for row in rows)
    if normalize_name(column) == _DESIRABLE:
        return not all(str(value).lower() in ("true", "false") for value in values)
    return bool(match_name(REASONING_FIELDS, column)) and not any(
        isinstance(value, str) and value.strip().lower() not in _SWITCH_WORDS for value in values
    )


def _is_empty(value: Any) -> bool:
    return is_blank(value) or value in ([], {}, "[]", "{}")


def _with_extra(conversation: Conversation, row: Row, column: str) -> Conversation:
    """Add what an extra column holds to the conversation, or raise if it cannot be trained on."""
    kind, messages = match_name(_EXTRAS, column), conversation.messages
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
        start = next((at for at, each in enumerate(messages) if each["role"] != "system"), len(messages))
        history = _read_history(row, column)
        return replace(conversation, messages=[*messages[:start], *history, *messages[start:]])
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
        return replace(conversation, tools=conversation.tools + _read_tools(row, column))
    value = parse_json_cell(row.value(column), repr(column), row)
    options = {"documents": _read_documents(value, row)} if kind == "documents" else value
    if not isinstance(options, Mapping):
        raise row.error(f"{column!r} should be a JSON object, not {quote_value(value)}")
    return replace(conversation, options={**conversation.options, **options})


def _read_history(row: Row, column: str) -> list[Message]:
    """Read earlier turns, given as messages or as Alpaca's pairs of a question and its answer."""
    messages: list[Message] = []
    for item in row.items(column):
        if isinstance(item, list | tuple) and len(item) == 2:
            question, answer = (row.as_text(text, column) for text in item)
            messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        else:
            messages.append(read_message(item, row))
    return messages


def _read_tools(row: Row, column: str) -> list[Any]:
    value = row.value(column)
    value = parse_json_cell(as_list(value) or value, repr(column), row)
    tools = [parse_json_cell(tool, "a tool", row) for tool in (value if isinstance(value, list) else [value])]
    for tool in tools:
        function = tool.get("function", tool) if isinstance(tool, Mapping) else None
        if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
            raise row.error(f"a tool is a JSON schema with a name, unlike {quote_value(tool)}")
    return tools


def _read_documents(value: Any, row: Row) -> list[Any]:
    documents = [{"text": each} if isinstance(each, str) else each for each in as_list(value) or [value]]
    if not all(isinstance(each, Mapping) and isinstance(each.get("text"), str) for each in documents):
        raise row.error(f"each of the documents has a text, unlike {quote_value(value)}")
    return documents
