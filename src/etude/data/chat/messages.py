"""Conversations, and the parsing of their messages in the formats of OpenAI, ShareGPT and `transformers`."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from etude.data.io import limits
from etude.data.io.rows import Row, quote_value

# `role` and `content` are strings. An assistant's may add `reasoning_content`, `tool_calls` with their
# arguments as a mapping, and `weight: 0`. Any other field is passed to the template as it came.
Message = Mapping[str, Any]

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_ROLES = {  # other names for the standard roles
    "human": "user",
    **dict.fromkeys(("gpt", "model", "bot", "chatgpt"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
}
_CALLING_ROLES = ("function_call", "tool_call")
_BODY_FIELDS = ("content", "value", "tool_calls", "function_call", *REASONING_FIELDS)
_SCORING_FIELDS = ("weight", "train", "training")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_THOUGHT = re.compile(r"\s*(?P<opening><think>)?(?P<reasoning>.*?)</think>\s*", re.DOTALL)


@dataclass(frozen=True)
class Conversation:
    """Messages, with everything else that a chat template takes."""

    messages: list[Message]
    tools: list[Any] = field(default_factory=list)  # JSON schemas
    options: dict[str, Any] = field(default_factory=dict)  # other variables of the template
    plain: bool = False  # it came as a prompt's text, so a model without a template can read it too

    @property
    def answers(self) -> list[int]:
        """The indices of the messages to learn. One that opens the conversation has no prompt, so is not."""
        return [
            index
            for index, message in enumerate(self.messages)
            if index and message["role"] == "assistant" and message.get("weight", 1)
        ]

    @property
    def text(self) -> str:
        """The messages joined as a plain prompt."""
        return "\n\n".join(message["content"] for message in self.messages)

    def until(self, index: int) -> "Conversation":
        """Return the conversation before the message at `index`."""
        return replace(self, messages=self.messages[:index])

    def then(self, message: Message) -> "Conversation":
        """Return the conversation with this message appended."""
        return replace(self, messages=[*self.messages, message])

    def as_prompt(self) -> "Conversation":
        """Return the conversation with the answers that it has so far marked as read, and not learned."""
        read = [{**each, "weight": 0} if each["role"] == "assistant" else each for each in self.messages]
        return replace(self, messages=read)

    def map_strings(self, change: Callable[[str], str]) -> "Conversation":
        """Return the conversation with `change` applied to every string in it, however deep."""

        def changed(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {key: changed(item) for key, item in value.items()}
            if isinstance(value, list):
                return [changed(item) for item in value]
            return change(value) if isinstance(value, str) else value

        return Conversation(changed(self.messages), changed(self.tools), changed(self.options), self.plain)


def to_conversation(text: str) -> Conversation:
    """Return a conversation in which the user says `text`."""
    return Conversation([{"role": "user", "content": text}], plain=True)


def match_reasoning(content: str) -> re.Match[str] | None:
    """Match the `reasoning` at the start of a content, up to `</think>`. The `opening` tag may be missing."""
    return _THOUGHT.match(content) if "</think>" in content else None


def has_reasoning(message: Message) -> bool:
    """Return whether a message has reasoning, in its own field or at the start of its content."""
    inline = match_reasoning(message["content"])
    return bool(message.get("reasoning_content") or (inline and inline["reasoning"].strip()))


def read_message(item: Any, row: Row) -> Message:
    """Convert a message in any of the known formats to a `Message`. Errors name the `row` that it is in."""
    fields = item if isinstance(item, Mapping) else {}
    given = {name: value for name, value in fields.items() if value is not None}
    role = given.pop("role", given.pop("from", None))
    if not isinstance(role, str) or fields.keys().isdisjoint(_BODY_FIELDS):
        raise row.error(f"a message has a role and a content, unlike {quote_value(item)}")
    role, content = role.strip().lower(), given.pop("content", given.pop("value", None))
    content = content or given.pop("refusal", content)  # OpenAI's logs keep the text of a refusal apart
    calls = given.pop("tool_calls", given.pop("function_call", None))
    if role in _CALLING_ROLES:
        thought = match_reasoning(content) if isinstance(content, str) else None
        content, calls = (thought[0], content[thought.end() :]) if thought else (None, content)
        role = "assistant"
    role = _ROLES.get(role, role)
    text, reasoning = _text_and_reasoning(content, role, row)
    if not reasoning:
        reasoning = [row.as_text(given[name], name) for name in REASONING_FIELDS if given.get(name)][:1]
    message = {name: value for name, value in given.items() if name not in _SCORING_FIELDS + REASONING_FIELDS}
    message |= {"role": role, "content": text}
    calls = parse_json_cell(calls, "a tool call", row)
    if calls:
        calls = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_read_call(call, row) for call in calls]
    if "".join(reasoning).strip():
        message["reasoning_content"] = "\n\n".join(reasoning)
    if role == "assistant" and not _is_scored(given, row):
        message["weight"] = 0
    return message


def parse_json_cell(value: Any, what: str, row: Row) -> Any:
    """Return a value that a file may hold as it is or as a string of JSON. A blank string gives None."""
    if not isinstance(value, str):
        # Parquet gives each mapping of a column the keys of all the others, as nulls.
        return _without_nulls(value) if ".parquet" in row.path.suffixes else value
    try:
        value = json.loads(value) if value.strip() else None
        if not limits.is_too_deep(value):
            return value
    except (ValueError, RecursionError):
        pass
    raise row.error(f"{what} should be JSON, not {quote_value(value)}")


def _without_nulls(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _text_and_reasoning(content: Any, role: str, row: Row) -> tuple[str, list[str]]:
    """Return the text and reasoning of a content: a string, a list of parts, or a tool's return value."""
    is_parts = isinstance(content, list) and all(isinstance(p, Mapping) and "type" in p for p in content)
    has_text = is_parts and any(part["type"] in _TEXT_PARTS for part in content)
    if role == "tool" and not isinstance(content, str | None) and not has_text:
        return json.dumps(content, ensure_ascii=False, default=str), []
    if not is_parts:
        return row.as_text(content, "content"), []
    texts, reasoning = list[str](), list[str]()
    for part in content:
        kind = part["type"]
        if kind not in (*_TEXT_PARTS, "thinking", "reasoning"):
            raise row.error(
                f"a message has a part of type {quote_value(kind)}, but Etude reads only text there"
            )
        text = next((part[name] for name in ("text", kind, "content") if part.get(name) is not None), None)
        (texts if kind in _TEXT_PARTS else reasoning).append(row.as_text(text, "content"))
    return "".join(texts), reasoning


def _read_call(call: Any, row: Row) -> dict[str, Any]:
    call = parse_json_cell(call, "a tool call", row)
    function = (call.get("function") or call) if isinstance(call, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise row.error(f"a tool call has a name and arguments, unlike {quote_value(call)}")
    given = next((function[name] for name in ("arguments", "parameters", "args") if function.get(name)), None)
    arguments = parse_json_cell(given, "a tool call's arguments", row) or {}
    if not isinstance(arguments, Mapping):
        raise row.error(f"a tool call's arguments should be a JSON object, not {quote_value(arguments)}")
    call_id = {"id": call["id"]} if call.get("id") else {}
    return call_id | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _is_scored(fields: Mapping[str, Any], row: Row) -> bool:
    for name in _SCORING_FIELDS:
        if fields.get(name, 1) not in (0, 1):
            raise row.error(f"an answer's {name} should be 0 or 1, not {quote_value(fields[name])}")
    return all(fields.get(name, 1) for name in _SCORING_FIELDS)
