"""One turn as text: the prompt that inference gives, and what the model must write after it.

A template's text for a finished conversation is no guide to that. It may cut reasoning, move the system
message, or leave out a `<think>` that its generation prompt has. So each answer is rendered as the last.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from etude.data.chat_messages import Conversation, Message, inline_reasoning
from etude.data.chat_template import ChatTemplate
from etude.data.prefixes import common_length
from etude.errors import DataError

# Words that stand in for text while the template renders.
_PLACEHOLDER = "EtudePlaceholder"
_HIDDEN_CLOSING = "EtudeEndOfThought"
_OPENING, _CLOSING = "<think>", "</think>"
_TAG_OR_CHARACTER = re.compile(r"<[^<>\s]*>|.", re.DOTALL)


class Answer(NamedTuple):
    """An assistant's message, with its reasoning apart, wherever the row had it."""

    message: Message
    reasoning: str
    typed: str  # the reasoning with its tags, if the content began with it

    @classmethod
    def of(cls, message: Message, template: ChatTemplate) -> "Answer":
        own = dict(message)
        if reasoning := own.pop("reasoning_content", ""):
            return cls(own, reasoning.strip(), "")
        inline = inline_reasoning(own["content"])
        # Data from a model whose prompt opens the reasoning has only the closing tag.
        if inline and (inline["opening"] or template.mentions(_CLOSING)):
            return cls(
                own | {"content": own["content"][inline.end() :]}, inline["reasoning"].strip(), inline[0]
            )
        return cls(own, "", "")


def answer_text(template: ChatTemplate, before: Conversation, prompt: str, answer: Answer) -> str:
    """What follows `prompt`, which is the text of `before`: the answer, and the template's text after it."""
    content, calls = answer.message["content"], "tool_calls" in answer.message
    # Many templates cut a content at this tag.
    message = {**answer.message, "content": content.replace(_CLOSING, _HIDDEN_CLOSING)}

    def written(**changes: str) -> tuple[str, str]:
        unmatched, text = _continuation(template, before, prompt, message | changes)
        return unmatched.strip(), text.replace(_HIDDEN_CLOSING, _CLOSING)

    is_open = prompt.rstrip().endswith(_OPENING)
    if answer.reasoning and prompt.rstrip().endswith(_CLOSING):
        raise _no_room_for_reasoning()
    if not template.prints_reasoning(calls):
        thought = _thought(answer, prompt, is_open)
        if not thought or (calls and not content):
            return _with_thought(_PLACEHOLDER + written()[1], thought, answer, is_open)
        return _with_thought(written(content=_PLACEHOLDER + message["content"])[1], thought, answer, is_open)
    if answer.reasoning:
        unmatched, text = written(reasoning_content=answer.reasoning)
        if unmatched and not is_open:
            raise _no_room_for_reasoning()
        return text
    return _without_reasoning(written)


def _without_reasoning(written: Callable[..., tuple[str, str]]) -> str:
    """If the prompt opens the reasoning, the answer must close it as it would after some."""
    unmatched, text = written()
    if unmatched:
        still_unmatched, reasoned = written(reasoning_content=_PLACEHOLDER)
        if not still_unmatched:
            return reasoned.replace(_PLACEHOLDER, "")
    return text


def _thought(answer: Answer, prompt: str, is_open: bool) -> str:
    """What goes before the content under a template that has no place for reasoning."""
    if is_open:
        if answer.typed:
            return answer.typed.lstrip().removeprefix(_OPENING).lstrip()
        return answer.reasoning + (f"\n{_CLOSING}\n\n" if prompt.endswith("\n") else _CLOSING)
    if prompt.rstrip().endswith(_CLOSING):
        return ""
    return answer.typed or (f"{_OPENING}\n{answer.reasoning}\n{_CLOSING}\n\n" if answer.reasoning else "")


def _with_thought(text: str, thought: str, answer: Answer, is_open: bool) -> str:
    """`text` has a placeholder where the content begins."""
    bare = text.replace(_PLACEHOLDER, "")
    if is_open and bare.lstrip().startswith(_CLOSING):  # the template closes the reasoning itself
        return answer.reasoning + bare
    return text.replace(_PLACEHOLDER, thought)


def _continuation(
    template: ChatTemplate, before: Conversation, prompt: str, message: Message
) -> tuple[str, str]:
    """The end of the prompt that the finished turn lacks, and the text of that turn from there on."""
    whole = template.render(before.then(message))
    if whole.startswith(prompt):
        return "", whole[len(prompt) :]
    # The earlier messages may be written differently too, so compare only what follows the last of them.
    *earlier, last = before.messages
    marked = replace(before, messages=[*earlier, {**last, "content": last["content"] + _PLACEHOLDER}])
    opening, turn = (
        _TAG_OR_CHARACTER.findall(text.partition(_PLACEHOLDER)[2] or text)
        for text in (template.render(marked, opened=True), template.render(marked.then(message)))
    )
    shared = common_length([opening, turn])
    unmatched = "".join(opening[shared:])
    if unmatched.strip() and not unmatched.lstrip().startswith("<"):
        raise DataError("the chat template begins this answer otherwise than its generation prompt does")
    return unmatched, "".join(turn[shared:])


def _no_room_for_reasoning() -> DataError:
    return DataError(
        "an answer has reasoning, but the chat template's prompt for it has already closed the reasoning. "
        "Remove it, or turn reasoning on in the row's chat_template_kwargs"
    )
