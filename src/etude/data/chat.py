"""Conversations as tokens, through a tokenizer's chat template.

Each answer is learned exactly as it follows the tokens that inference gives as its prompt. Consecutive turns
share a sequence for as long as each prompt begins with the sequence so far.
"""

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

from etude.data.chat_check import PartsCheck, check_answer
from etude.data.chat_messages import Conversation, Message
from etude.data.chat_template import ChatTemplate
from etude.data.chat_turns import Answer, answer_text
from etude.data.spelled_tokens import SpelledTokens, any_of, tokens_after
from etude.data.tokenizer import STOP_IDS, Tokenizer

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


def already_templated(tokenizer: Tokenizer, prompts: Iterable[str]) -> list[bool]:
    """Whether a template has written each prompt.

    Such a prompt begins with a special token, or else ends as the prompts of the tokenizer's own template do:
    the markers of Zephyr's and of Llama 2's are ordinary text.
    """
    spelled = SpelledTokens(tokenizer)
    ending = ChatTemplate(tokenizer).prompt_ending if tokenizer.settings.get("chat_template") else ""
    return [spelled.begins(text) or (ending != "" and text.rstrip().endswith(ending)) for text in prompts]


def ready_for_chat(tokenizer: Tokenizer) -> Tokenizer:
    """With a template, and with the tokens that end an answer as its end tokens."""
    if not tokenizer.settings.get("chat_template"):
        opening = "{{ bos_token }}" if tokenizer.frame[0] else ""
        return tokenizer.with_settings(chat_template=opening + _OWN_TEMPLATE, **{TUNED_ON_CHAT: True})
    template = ChatTemplate(tokenizer)
    return stopping_at(tokenizer, template.turn_end, template.call_end, chat=True)


def stopping_at(tokenizer: Tokenizer, end: str | None, also: str | None = None, *, chat: bool) -> Tokenizer:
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


class Encoded(NamedTuple):
    sequences: list[TokenSequence]
    answers: int  # those that are in the sequences, whole or in part


class Chat:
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

    def encode(self, conversation: Conversation, limit: int) -> Encoded:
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
        return Encoded(sequences, answers)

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
        return ended.with_strings(lambda text: self._quotable.sub(rf"{_QUOTE}\g<0>", text))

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
        ids = tokens_after(backend, after, head)
        for part in quoting:
            token = self._quotable.match(part)
            length = token.end() if token else 0
            # "0" stands for any text before them, so that neither gains a leading space.
            ids += tokens_after(self._tokenizer.literal, "0", part[:length])
            ids += tokens_after(backend, "0", part[length:])
        return ids

    @cached_property
    def _quotable(self) -> re.Pattern[str]:
        return any_of(set(self._tokenizer.special_tokens.values()) - {"<think>", "</think>"})

    @cached_property
    def _stop_pattern(self) -> re.Pattern[str]:
        tokens = (self._tokenizer.backend.id_to_token(id_) for id_ in self.stop_ids if id_ >= 0)
        return re.compile(f"(?<!{_QUOTE})(?:{any_of(filter(None, tokens)).pattern})")
