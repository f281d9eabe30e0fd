"""Conversations as tokens, through a tokenizer's chat template.

Each answer is learned exactly as it follows the tokens that inference gives as its prompt. Consecutive turns
share a sequence for as long as each prompt begins with the sequence so far.

Proving that a chat template loses no part of a turn.

One turn as text: the prompt that inference gives, and what the model must write after it.

A template's text for a finished conversation is no guide to that. It may cut reasoning, move the system
message, or leave out a `<think>` that its generation prompt has. So each answer is rendered as the last.

How far sequences agree.
"""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from etude.data.chat.messages import Conversation, Message, match_reasoning
from etude.data.chat.template import ChatTemplate
from etude.data.text.encode import SpecialTokenMatcher, encode_after, token_pattern
from etude.data.text.tokenizer import STOP_IDS, Tokenizer
from etude.errors import DataError
from etude.utils.logging import quote_data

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
            part = _CONTENTS.get(role, f"the messages of the role {quote_data(repr(role[:40]))}")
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


def common_prefix_length(sequences: Sequence[Any]) -> int:
    """Of the prefix that all of these texts, or tuples of tokens, share."""
    first, last = min(sequences), max(sequences)
    return next((index for index, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))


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
        inline = match_reasoning(own["content"])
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
    shared = common_prefix_length([opening, turn])
    unmatched = "".join(opening[shared:])
    if unmatched.strip() and not unmatched.lstrip().startswith("<"):
        raise DataError("the chat template begins this answer otherwise than its generation prompt does")
    return unmatched, "".join(turn[shared:])


def _no_room_for_reasoning() -> DataError:
    return DataError(
        "an answer has reasoning, but the chat template's prompt for it has already closed the reasoning. "
        "Remove it, or turn reasoning on in the row's chat_template_kwargs"
    )


TUNED_ON_CHAT = "etude_chat"  # among a tokenizer's settings: whether `instruct` used the template
# It needs no new token, so it can be learned with the embeddings frozen.
_OWN_TEMPLATE = (
    "{% if tools %}{{ '### Tools\n' + tools | map('tojson') | join('\n') + '\n\n' }}{% endif %}"
    "{% for message in messages %}"
    "{{ '### ' + message['role'] | capitalize + '\n' + (message['content'] or '') }}"
    "{% for call in message['tool_calls'] or [] %}"
    "{{ '<tool_call>' + call['function'] | tojson + '</tool_call>' }}{% endfor %}"
    "{{ eos_token + '\n' if message['role'] == 'assistant' else '\n\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '### Assistant\n' }}{% endif %}"
)
_QUOTE = "EtudeQuotes"  # stands before a special token that a message spells out, while the template renders


def is_chat_model(tokenizer: Tokenizer) -> bool:
    """Whether its model was tuned on its template. A base model that ships one does not stop at its turns."""
    if not tokenizer.settings.get("chat_template"):
        return False
    if TUNED_ON_CHAT in tokenizer.settings:
        return bool(tokenizer.settings[TUNED_ON_CHAT])
    end = ChatTemplate(tokenizer).turn_end
    return end is None or tokenizer.backend.token_to_id(end) in tokenizer.stop_ids


def are_templated(tokenizer: Tokenizer, prompts: Iterable[str]) -> list[bool]:
    """Whether a template has written each prompt.

    Such a prompt begins with a special token, or else ends as the prompts of the tokenizer's own template do:
    the markers of Zephyr's and of Llama 2's are ordinary text.
    """
    spelled = SpecialTokenMatcher(tokenizer)
    ending = ChatTemplate(tokenizer).prompt_ending if tokenizer.settings.get("chat_template") else ""
    return [spelled.begins(text) or (ending != "" and text.rstrip().endswith(ending)) for text in prompts]


def prepare_for_chat(tokenizer: Tokenizer) -> Tokenizer:
    """With a template, and with the tokens that end an answer as its end tokens."""
    if not tokenizer.settings.get("chat_template"):
        opening = "{{ bos_token }}" if tokenizer.frame[0] else ""
        return tokenizer.with_settings(chat_template=opening + _OWN_TEMPLATE, **{TUNED_ON_CHAT: True})
    template = ChatTemplate(tokenizer)
    return with_stop_tokens(tokenizer, template.turn_end, template.call_end, chat=True)


def with_stop_tokens(
    tokenizer: Tokenizer, end: str | None, also: str | None = None, *, chat: bool
) -> Tokenizer:
    """With `end` as its end token, for a run that uses the chat template or not.

    Generation also stops at `also`, and wherever it did before.
    """
    settings: dict[str, object] = {TUNED_ON_CHAT: chat}
    if end:
        settings["eos_token"] = end
    stops = _stop_ids(tokenizer, end, also)
    if len(stops) > 1:
        settings[STOP_IDS] = stops
    return tokenizer.with_settings(**settings)


def _stop_ids(tokenizer: Tokenizer, *ends: str | None) -> list[int]:
    ids = [tokenizer.backend.token_to_id(token) for token in ends if token]
    return list(dict.fromkeys(id_ for id_ in (*ids, *tokenizer.stop_ids) if id_ is not None))


class TokenSequence(NamedTuple):
    ids: list[int]
    scored: list[bool]  # whether each is part of an answer, or the token that ends one


class EncodedChat(NamedTuple):
    sequences: list[TokenSequence]
    answers: int  # those that are in the sequences, whole or in part


class ChatEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._template = tokenizer, ChatTemplate(tokenizer)
        self._parts = PartsCheck(self._turn_text)
        self._prompt_parts = PartsCheck(partial(self._template.render, opened=True))

    def prompt(self, conversation: Conversation) -> list[int]:
        """Up to where the next answer begins. Raises `DataError` if the template leaves out what is asked."""
        conversation = self._quoted(conversation)
        answered = [index for index, each in enumerate(conversation.messages) if each["role"] == "assistant"]
        self._prompt_parts.check(conversation, max(answered, default=-1) + 1)
        text = self._template.render(conversation, opened=True)
        return self._encode(text) or [self._tokenizer.start_id]

    def encode(self, conversation: Conversation, limit: int) -> EncodedChat:
        """The sequences that teach every answer whose prompt is shorter than `limit` tokens.

        Raises `DataError` if the template cannot express a part of those turns.
        """
        conversation = self._quoted(conversation)
        sequences, answers, first = list[TokenSequence](), 0, 0
        for index in conversation.answers:
            before = conversation.until(index)
            prompt = self._template.render(before, opened=True)
            prompt_ids = self._encode(prompt) or [self._tokenizer.start_id]
            if len(prompt_ids) >= limit:
                # After a tool's result a later prompt may be shorter, as the template cuts the reasoning.
                if before.messages[-1]["role"] == "user":
                    break
                continue
            self._parts.check(conversation.until(index + 1), first)
            answer = Answer.of(conversation.messages[index], self._template)
            text = self._answer_text(before, prompt, answer)
            check_answer(text, answer.message["content"], answer.reasoning)
            answer_ids = self._encode(text, after=prompt)
            scored: list[bool] = []
            if sequences and prompt_ids[: len(sequences[-1].ids)] == sequences[-1].ids:
                scored = sequences.pop().scored
            scored += [False] * (len(prompt_ids) - len(scored)) + [True] * len(answer_ids)
            sequences.append(TokenSequence(prompt_ids + answer_ids, scored))
            answers, first = answers + 1, index + 1
        return EncodedChat(sequences, answers)

    @cached_property
    def stop_ids(self) -> list[int]:
        """The tokens that end an answer or a tool call."""
        return _stop_ids(self._tokenizer, self._template.turn_end, self._template.call_end)

    def _turn_text(self, conversation: Conversation) -> str:
        before, answer = conversation.until(-1), Answer.of(conversation.messages[-1], self._template)
        prompt = self._template.render(before, opened=True)
        return prompt + self._answer_text(before, prompt, answer)

    def _answer_text(self, before: Conversation, prompt: str, answer: Answer) -> str:
        """Up to the first token at which generation stops, which is added if the template has none."""
        text = answer_text(self._template, before, prompt, answer)
        if stop := self._stop_pattern.search(text):
            return text[: stop.end()]
        after = self._template.after_answer
        end = self._template.next_turn_stop("tool_calls" in answer.message)
        text = text.removesuffix(after[len(after.rstrip()) :])
        return text + (end or str(self._tokenizer.backend.id_to_token(self._tokenizer.end_id)))

    def _quoted(self, conversation: Conversation) -> Conversation:
        """With a mark before each special token that it spells out."""
        ended = replace(conversation, messages=list(map(self._without_end, conversation.messages)))
        return ended.map_strings(lambda text: self._quotable.sub(rf"{_QUOTE}\g<0>", text))

    def _without_end(self, message: Message) -> Message:
        """An answer copied from a model's output may keep its end token, which the template is to add.

        After a word and a space, or beside another special token, it is being spoken of, and stays.
        """
        content = message["content"].rstrip()
        stop = self._stop_pattern.search(content) if message["role"] == "assistant" else None
        if not stop or stop.end() < len(content):
            return message
        text = content[: stop.start()]
        is_mention = not text or re.search(r"[\w:,] $", text[-2:]) or self._quotable.search(text)
        return message if is_mention else {**message, "content": text}

    def _encode(self, text: str, after: str = "") -> list[int]:
        """The template's special tokens are recognised. One that a message spells out stays text."""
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
        return token_pattern(set(self._tokenizer.special_tokens.values()) - {"<think>", "</think>"})

    @cached_property
    def _stop_pattern(self) -> re.Pattern[str]:
        tokens = (self._tokenizer.backend.id_to_token(id_) for id_ in self.stop_ids if id_ >= 0)
        return re.compile(f"(?<!{_QUOTE})(?:{token_pattern(filter(None, tokens)).pattern})")
