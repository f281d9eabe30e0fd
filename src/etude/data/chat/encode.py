"""Encoding conversations as tokens and a loss mask for SFT, through the tokenizer's chat template.

Each answer is learned exactly as it follows the tokens that inference gives as its prompt. The template's
text for the finished conversation is no guide to that: it may cut reasoning, move the system message, or
leave out a `<think>` that its generation prompt has. So each answer is rendered as if it were the last.
Consecutive turns share a sequence for as long as each prompt begins with the sequence so far.
"""

import re
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

from etude.data.chat.messages import Conversation, Message, match_reasoning
from etude.data.chat.template import ChatTemplate, collect_stop_ids
from etude.data.text.encode import encode_after, token_pattern
from etude.data.text.tokenizer import Tokenizer
from etude.errors import DataError
from etude.utils.logging import quote_data
from etude.utils.sequences import common_prefix_length

_REMEDY = "Remove that from the data, or use a model whose template has a place for it"
_CONTENTS = {  # what an error calls the content of each role
    "system": "the system message",
    "developer": "the system message",
    "user": "a user's message",
    "assistant": "an answer's text",
    "tool": "a tool's result",
}

# Words that stand in for text while the template renders.
_PLACEHOLDER = "EtudePlaceholder"
_HIDDEN_END_THINK = "EtudeEndOfThought"
_THINK, _END_THINK = "<think>", "</think>"
_TAG_OR_CHARACTER = re.compile(r"<[^<>\s]*>|.", re.DOTALL)

_QUOTE = "EtudeQuotes"  # stands before a special token that a message spells out, while the template renders


class TokenSequence(NamedTuple):
    """Token ids, and their loss mask."""

    ids: list[int]
    scored: list[bool]  # whether each token is part of an answer, or ends one


class EncodedChat(NamedTuple):
    """The training sequences of one conversation."""

    sequences: list[TokenSequence]
    answers: int  # how many are in the sequences, whole or in part


class _Answer(NamedTuple):
    """An assistant's message, with its reasoning taken out of whichever field the row had it in."""

    message: Message
    reasoning: str
    raw_reasoning: str  # the reasoning with its tags, if the content began with it

    @classmethod
    def of(cls, message: Message, template: ChatTemplate) -> "_Answer":
        fields = dict(message)
        if reasoning := fields.pop("reasoning_content", ""):
            return cls(fields, reasoning.strip(), "")
        inline = match_reasoning(fields["content"])
        # Data from a model whose prompt opens the reasoning has only the closing tag.
        if inline and (inline["opening"] or template.mentions(_END_THINK)):
            fields["content"] = fields["content"][inline.end() :]
            return cls(fields, inline["reasoning"].strip(), inline[0])
        return cls(fields, "", "")


class ChatEncoder:
    """Turns conversations into the tokens of a prompt, or into sequences to train on."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._template = tokenizer, ChatTemplate(tokenizer)
        self._turn_check = _DropCheck(self._turn_text)
        self._prompt_check = _DropCheck(partial(self._template.render, generation_prompt=True))
        self._whole_check = _DropCheck(self._template.render)

    def prompt(self, conversation: Conversation) -> list[int]:
        """Return the tokens up to the next answer. Raises `DataError` if the template drops a part."""
        conversation = self._mark_quotes(conversation)
        answered = [index for index, each in enumerate(conversation.messages) if each["role"] == "assistant"]
        self._prompt_check.check(conversation, max(answered, default=-1) + 1)
        text = self._template.render(conversation, generation_prompt=True)
        return self._encode(text) or [self._tokenizer.start_id]

    def whole(self, conversation: Conversation) -> list[int]:
        """Return the tokens of a finished conversation. Raises `DataError` if the template drops a part."""
        conversation = self._mark_quotes(conversation)
        ends = [at + 1 for at, each in enumerate(conversation.messages) if at and each["role"] == "assistant"]
        # Each turn is checked as the last one, since a template may well shorten those before it.
        for first, end in pairwise([0, *ends]):
            self._whole_check.check(conversation.until(end), first)
        return self._encode(self._template.render(conversation))

    def encode(self, conversation: Conversation, limit: int) -> EncodedChat:
        """Return sequences that teach every answer whose prompt is shorter than `limit` tokens.

        Raises `DataError` if the template cannot express a part of those turns.
        """
        conversation = self._mark_quotes(conversation)
        sequences, answers, first = list[TokenSequence](), 0, 0
        for index in conversation.answers:
            before = conversation.until(index)
            prompt = self._template.render(before, generation_prompt=True)
            prompt_ids = self._encode(prompt) or [self._tokenizer.start_id]
            if len(prompt_ids) >= limit:
                # After a tool's result a later prompt may be shorter, as the template cuts the reasoning.
                if before.messages[-1]["role"] == "user":
                    break
                continue
            self._turn_check.check(conversation.until(index + 1), first)
            answer = _Answer.of(conversation.messages[index], self._template)
            text = self._answer_text(before, prompt, answer)
            _check_answer(text, answer.message["content"], answer.reasoning)
            answer_ids = self._encode(text, after=prompt)
            scored: list[bool] = []
            # The last sequence is extended if this prompt begins with it.
            if sequences and prompt_ids[: len(sequences[-1].ids)] == sequences[-1].ids:
                scored = sequences.pop().scored
            scored += [False] * (len(prompt_ids) - len(scored)) + [True] * len(answer_ids)
            sequences.append(TokenSequence(prompt_ids + answer_ids, scored))
            answers, first = answers + 1, index + 1
        return EncodedChat(sequences, answers)

    @cached_property
    def stop_ids(self) -> list[int]:
        """The tokens that end an answer or a tool call."""
        return collect_stop_ids(self._tokenizer, self._template.turn_end, self._template.call_end)

    def _turn_text(self, conversation: Conversation) -> str:
        """Return all that the model reads and writes in the conversation's last turn."""
        before, answer = conversation.until(-1), _Answer.of(conversation.messages[-1], self._template)
        prompt = self._template.render(before, generation_prompt=True)
        return prompt + self._answer_text(before, prompt, answer)

    def _answer_text(self, before: Conversation, prompt: str, answer: _Answer) -> str:
        """Return the answer's text through its first stop token, which is added if the template has none."""
        text = _render_answer(self._template, before, prompt, answer)
        if stop := self._stop_pattern.search(text):
            return text[: stop.end()]
        after = self._template.after_answer
        end = self._template.next_turn_stop("tool_calls" in answer.message)
        text = text.removesuffix(after[len(after.rstrip()) :])
        return text + (end or str(self._tokenizer.backend.id_to_token(self._tokenizer.end_id)))

    def _mark_quotes(self, conversation: Conversation) -> Conversation:
        """Put `_QUOTE` before each special token that a message spells out, so that it stays text."""
        ended = replace(conversation, messages=list(map(self._without_end, conversation.messages)))
        return ended.map_strings(lambda text: self._quotable.sub(rf"{_QUOTE}\g<0>", text))

    def _without_end(self, message: Message) -> Message:
        """Strip the end token that an answer copied from a model's output may have: the template adds it.

        After a word and a space, or beside another special token, it is only being mentioned, and stays.
        """
        content = message["content"].rstrip()
        stop = self._stop_pattern.search(content) if message["role"] == "assistant" else None
        if not stop or stop.end() < len(content):
            return message
        text = content[: stop.start()]
        is_mention = not text or re.search(r"[\w:,] $", text[-2:]) or self._quotable.search(text)
        return message if is_mention else {**message, "content": text}

    def _encode(self, text: str, after: str = "") -> list[int]:
        """Encode rendered text. The template's special tokens are recognised, and quoted ones are not."""
        backend, (head, *quoting) = self._tokenizer.backend, text.split(_QUOTE)
        ids = encode_after(backend, after, head)
        for part in quoting:
            token = self._quotable.match(part)
            length = token.end() if token else 0
            # "0" stands for any text before them, so that neither gains a leading space.
            ids += encode_after(self._tokenizer.literal, "0", part[:length])
            ids += encode_after(backend, "0", part[length:])
        return ids

    @cached_property
    def _quotable(self) -> re.Pattern[str]:
        return token_pattern(set(self._tokenizer.special_tokens.values()) - {_THINK, _END_THINK})

    @cached_property
    def _stop_pattern(self) -> re.Pattern[str]:
        tokens = (self._tokenizer.backend.id_to_token(id_) for id_ in self.stop_ids if id_ >= 0)
        return re.compile(f"(?<!{_QUOTE})(?:{token_pattern(filter(None, tokens)).pattern})")


def _render_answer(template: ChatTemplate, before: Conversation, prompt: str, answer: _Answer) -> str:
    """Return what follows `prompt`, the text of `before`: the answer, and the template's text after it."""
    content, calls = answer.message["content"], "tool_calls" in answer.message
    # Many templates cut a content at this tag.
    message = {**answer.message, "content": content.replace(_END_THINK, _HIDDEN_END_THINK)}

    def render(**changes: str) -> tuple[str, str]:
        unmatched, text = _render_after_prompt(template, before, prompt, message | changes)
        return unmatched.strip(), text.replace(_HIDDEN_END_THINK, _END_THINK)

    is_open = prompt.rstrip().endswith(_THINK)  # the prompt has opened a reasoning block
    if answer.reasoning and prompt.rstrip().endswith(_END_THINK):
        raise _closed_reasoning_error()
    if not template.prints_reasoning(calls):
        thought = _inline_thought(answer, prompt, is_open)
        if not thought or (calls and not content):
            return _insert_thought(_PLACEHOLDER + render()[1], thought, answer, is_open)
        return _insert_thought(render(content=_PLACEHOLDER + message["content"])[1], thought, answer, is_open)
    if answer.reasoning:
        unmatched, text = render(reasoning_content=answer.reasoning)
        if unmatched and not is_open:
            raise _closed_reasoning_error()
        return text
    unmatched, text = render()
    if unmatched:  # with no reasoning, a block that the prompt opens must still be closed
        still_unmatched, reasoned = render(reasoning_content=_PLACEHOLDER)
        if not still_unmatched:
            return reasoned.replace(_PLACEHOLDER, "")
    return text


def _inline_thought(answer: _Answer, prompt: str, is_open: bool) -> str:
    """Return the reasoning to put before the content, under a template that has no place for it."""
    if is_open:
        if answer.raw_reasoning:
            return answer.raw_reasoning.lstrip().removeprefix(_THINK).lstrip()
        return answer.reasoning + (f"\n{_END_THINK}\n\n" if prompt.endswith("\n") else _END_THINK)
    if prompt.rstrip().endswith(_END_THINK):
        return ""
    tagged = f"{_THINK}\n{answer.reasoning}\n{_END_THINK}\n\n" if answer.reasoning else ""
    return answer.raw_reasoning or tagged


def _insert_thought(text: str, thought: str, answer: _Answer, is_open: bool) -> str:
    """Put the reasoning into `text`, which has a placeholder where the content begins."""
    bare = text.replace(_PLACEHOLDER, "")
    if is_open and bare.lstrip().startswith(_END_THINK):  # the template closes the reasoning itself
        return answer.reasoning + bare
    return text.replace(_PLACEHOLDER, thought)


def _render_after_prompt(
    template: ChatTemplate, before: Conversation, prompt: str, message: Message
) -> tuple[str, str]:
    """Return the end of the prompt that the finished turn lacks, and that turn's text from there on."""
    whole = template.render(before.then(message))
    if whole.startswith(prompt):
        return "", whole[len(prompt) :]
    # The earlier messages may be written differently too, so compare only what follows the last of them.
    *earlier, last = before.messages
    marked = replace(before, messages=[*earlier, {**last, "content": last["content"] + _PLACEHOLDER}])
    opening, turn = (
        _TAG_OR_CHARACTER.findall(text.partition(_PLACEHOLDER)[2] or text)
        for text in (template.render(marked, generation_prompt=True), template.render(marked.then(message)))
    )
    shared = common_prefix_length([opening, turn])
    unmatched = "".join(opening[shared:])
    if unmatched.strip() and not unmatched.lstrip().startswith("<"):
        raise DataError("the chat template begins this answer otherwise than its generation prompt does")
    return unmatched, "".join(turn[shared:])


def _closed_reasoning_error() -> DataError:
    return DataError(
        "an answer has reasoning, but the chat template's prompt for it has already closed the reasoning. "
        "Remove it, or turn reasoning on in the row's chat_template_kwargs"
    )


class _DropCheck:
    """Checks that a template prints every part of a turn, by tagging each part and looking for the tags.

    Looking for the parts themselves would prove nothing: a short one occurs by chance, a tool's name is in
    both its schema and its call, and a template may escape either. Turns of one shape take the same path
    through a template, so each shape is tried once.
    """

    def __init__(self, turn_text: Callable[[Conversation], str]) -> None:
        self._turn_text = turn_text
        self._checked_shapes: set[Hashable] = set()

    def check(self, conversation: Conversation, first: int) -> None:
        """Check the conversation's last turn. The messages before `first` were checked in earlier turns."""
        messages = conversation.messages
        options = sorted((name, type(v) is bool and v) for name, v in conversation.options.items())
        shape = (first == 0, bool(conversation.tools), *options, *map(_shape, messages[max(0, first - 1) :]))
        if shape in self._checked_shapes:
            return
        tags = _Tagger()
        tools = [tags.tag_tool(tool) for tool in conversation.tools]
        tagged = [*messages[:first], *map(tags.tag_message, messages[first:])]
        text = self._turn_text(Conversation(tagged, tools, tags.tag_options(conversation.options)))
        lost = dict.fromkeys(part for tag, part in tags.parts.items() if tag not in text)
        if lost:
            raise DataError(f"the chat template leaves out {', and '.join(lost)}. {_REMEDY}")
        self._checked_shapes.add(shape)


def _check_answer(text: str, content: str, reasoning: str) -> None:
    """Raise if the template cut an answer because of what it says. It may change white space."""
    written = "".join(text.split())
    for part, name in ((content, "text"), (reasoning, "reasoning")):
        if "".join(part.split()) not in written:
            raise DataError(f"the chat template cuts or rewrites an answer's {name}. {_REMEDY}")


def _shape(message: Message) -> Hashable:
    calls = tuple(bool(call["function"]["arguments"]) for call in message.get("tool_calls", ()))
    return message["role"], bool(message["content"].strip()), calls, tuple(message)


class _Tagger:
    """Appends a unique tag to each part of a conversation."""

    def __init__(self) -> None:
        self.parts: dict[str, str] = {}  # by tag, as an error message calls them

    def tag_message(self, message: Message) -> Message:
        role, calls, tagged = message["role"], message.get("tool_calls"), dict(message)
        if message["content"].strip() and not (calls and message["content"].rstrip().endswith(_END_THINK)):
            part = _CONTENTS.get(role, f"the messages of the role {quote_data(repr(role[:40]))}")
            part = "the text beside a tool call" if calls else part
            tagged["content"] = self._tag(message["content"], part)
        if calls:
            tagged["tool_calls"] = [{**call, "function": self._tag_call(call["function"])} for call in calls]
        return tagged

    def tag_tool(self, tool: Message) -> Message:
        if "function" in tool:
            return {**tool, "function": self.tag_tool(tool["function"])}
        return {**tool, "name": self._tag(tool["name"], "the tools' schemas")}

    def tag_options(self, options: dict[str, Any]) -> dict[str, Any]:
        if not options.get("documents"):
            return options
        documents = [{**doc, "text": self._tag(doc["text"], "the documents")} for doc in options["documents"]]
        return options | {"documents": documents}

    def _tag_call(self, function: Message) -> Message:
        part = "tool calls"
        arguments = {
            self._tag(key, part): self._tag(value, part) if isinstance(value, str) else value
            for key, value in function["arguments"].items()
        }
        return {"name": self._tag(function["name"], part), "arguments": arguments}

    def _tag(self, text: str, part: str) -> str:
        tag = f"EtudeTag{len(self.parts)}x"
        self.parts[tag] = part
        return text + tag
