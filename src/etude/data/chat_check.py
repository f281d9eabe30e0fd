"""Proving that a chat template loses no part of a turn."""

from collections.abc import Callable, Hashable
from typing import Any

from etude.data.chat_messages import Conversation, Message
from etude.errors import DataError
from etude.privacy import quoted

_REMEDY = "Remove that from the data, or use a model whose template has a place for it"
_CONTENTS = {
    "system": "the system message",
    "developer": "the system message",
    "user": "a user's message",
    "assistant": "an answer's text",
    "tool": "a tool's result",
}


class PartsCheck:
    """Renders a turn with a tag of its own on every part, and looks for each tag in the text.

    Looking for the parts themselves would prove nothing: a short one occurs by chance, a tool's name is in
    both its schema and its call, and a template may escape either. Turns of one shape take the same path
    through a template, so each shape is tried once.
    """

    def __init__(self, turn_text: Callable[[Conversation], str]) -> None:
        """`turn_text` gives all that the model reads and writes in the turn that a conversation ends with."""
        self._turn_text = turn_text
        self._proven: set[Hashable] = set()

    def check(self, conversation: Conversation, first: int) -> None:
        """For the last turn of a conversation. Earlier turns have shown the messages before `first`."""
        messages = conversation.messages
        options = sorted((name, type(v) is bool and v) for name, v in conversation.options.items())
        shape = (first == 0, bool(conversation.tools), *options, *map(_shape, messages[max(0, first - 1) :]))
        if shape in self._proven:
            return
        tags = _Tags()
        tools = [tags.on_tool(tool) for tool in conversation.tools]
        tagged = [*messages[:first], *map(tags.on_message, messages[first:])]
        text = self._turn_text(Conversation(tagged, tools, tags.on_options(conversation.options)))
        if lost := dict.fromkeys(part for tag, part in tags.parts.items() if tag not in text):
            raise DataError(f"the chat template leaves out {', and '.join(lost)}. {_REMEDY}")
        self._proven.add(shape)


def check_answer(text: str, content: str, reasoning: str) -> None:
    """A template may also cut an answer for what it says. It may change white space."""
    written = "".join(text.split())
    for part, name in ((content, "text"), (reasoning, "reasoning")):
        if "".join(part.split()) not in written:
            raise DataError(f"the chat template cuts or rewrites an answer's {name}. {_REMEDY}")


def _shape(message: Message) -> Hashable:
    calls = tuple(bool(call["function"]["arguments"]) for call in message.get("tool_calls", ()))
    return message["role"], bool(message["content"].strip()), calls, tuple(message)


class _Tags:
    def __init__(self) -> None:
        self.parts: dict[str, str] = {}  # by tag, as an error message calls them

    def on_message(self, message: Message) -> Message:
        role, calls, tagged = message["role"], message.get("tool_calls"), dict(message)
        if message["content"].strip() and not (calls and message["content"].rstrip().endswith("</think>")):
            part = _CONTENTS.get(role, f"the messages of the role {quoted(repr(role[:40]))}")
            tagged["content"] = self._on(message["content"], "the text beside a tool call" if calls else part)
        if calls:
            tagged["tool_calls"] = [{**call, "function": self._on_call(call["function"])} for call in calls]
        return tagged

    def on_tool(self, tool: Message) -> Message:
        if "function" in tool:
            return {**tool, "function": self.on_tool(tool["function"])}
        return {**tool, "name": self._on(tool["name"], "the tools' schemas")}

    def on_options(self, options: dict[str, Any]) -> dict[str, Any]:
        if not options.get("documents"):
            return options
        documents = [
            {**each, "text": self._on(each["text"], "the documents")} for each in options["documents"]
        ]
        return options | {"documents": documents}

    def _on_call(self, function: Message) -> Message:
        part = "tool calls"
        arguments = {
            self._on(key, part): self._on(value, part) if isinstance(value, str) else value
            for key, value in function["arguments"].items()
        }
        return {"name": self._on(function["name"], part), "arguments": arguments}

    def _on(self, text: str, part: str) -> str:
        tag = f"EtudeTag{len(self.parts)}x"
        self.parts[tag] = part
        return text + tag
