"""Decoding what a model writes: its answer, apart from its reasoning and from its template's markers."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from etude.data.chat.answers import AnswerEncoder
from etude.data.chat.messages import Message, to_conversation
from etude.data.chat.template import THINKING_SWITCHES
from etude.data.text.encode import token_pattern
from etude.data.text.tokenizer import Tokenizer
from etude.errors import DataError

_THINK, _END_THINK = "<think>", "</think>"
_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
_ANSWER: dict[str, Any] = {"role": "assistant", "content": "ProbeAnswer"}
_FUNCTION = {"name": "ProbeAnswer", "arguments": {"key": "value"}}
_CALL = _ANSWER | {"content": "", "tool_calls": [{"type": "function", "function": _FUNCTION}]}
_PROBE_LIMIT = 2**20  # tokens, which no template's own text reaches


class Reply(NamedTuple):
    """What a model wrote in one turn."""

    answer: str
    reasoning: str


class _Markers(NamedTuple):
    """What a template has a model write around its answer."""

    reasoning_ends: tuple[str, ...]  # the likeliest first
    openings: tuple[str, ...]  # what follows the end of any reasoning, and then what precedes any answer
    closing: str


class ReplyDecoder:
    """Undoes an `AnswerEncoder`: from the tokens of a turn, it finds the answer."""

    def __init__(self, tokenizer: Tokenizer, encoder: AnswerEncoder) -> None:
        self._tokenizer, self._encoder = tokenizer, encoder
        self._stop_ids = set(encoder.stop_ids)
        self._special = token_pattern(tokenizer.special_tokens.values())

    def decode(self, tokens: Sequence[int]) -> Reply:
        """Return the reply in the tokens that follow a prompt."""
        return self.split(self.spell(tokens))

    def split(self, text: str) -> Reply:
        """Return the reply in a text, whose reasoning may have been opened by the prompt."""
        reasoning_ends, openings, closing = self._markers
        reasoning, text = "", text.strip().removesuffix(closing)
        if end := next((tag for tag in reasoning_ends if tag in text), None):
            reasoning, _, text = text.partition(end)
        for opening in openings:
            text = text.strip().removeprefix(opening)
        parts = text, reasoning.strip().removeprefix(_THINK)
        return Reply(*(self._special.sub("", part).strip() for part in parts))

    def spell(self, tokens: Sequence[int]) -> str:
        """Return the text of a turn with its template's markers, but without the token that ends it."""
        kept = [token for token in tokens if token not in self._stop_ids]
        return self._tokenizer.backend.decode(kept, skip_special_tokens=False)

    @cached_property
    def _markers(self) -> _Markers:
        thinking, thought = dict.fromkeys(THINKING_SWITCHES, True), {"reasoning_content": "ProbeReasoning"}
        # Some templates have a place for reasoning only before a tool call.
        before_text, before_call = (
            self._probe(fields | thought, thinking).partition("ProbeReasoning")[2].partition("ProbeAnswer")[0]
            for fields in (_ANSWER, _CALL)
        )
        tags = [tag[0] for tag in map(_TAG.search, (before_text, before_call)) if tag]
        ends = (*tags, before_text.strip() or _END_THINK, _END_THINK)
        opening, _, closing = self._probe(_ANSWER, {}).partition("ProbeAnswer")
        opening = opening.rpartition(ends[0])[2].strip()
        resumption = before_text.partition(ends[0])[2].strip().removesuffix(opening)
        return _Markers(ends, (resumption, opening), closing.strip())

    def _probe(self, answer: Message, options: dict[str, Any]) -> str:
        """Return the text that would be learned for an answer of marker words, or "" if it is refused."""
        answered = replace(to_conversation("ProbeQuestion"), options=options).then(answer)
        try:
            (sequence,) = self._encoder.encode(answered, _PROBE_LIMIT).sequences
        except DataError:
            return ""
        text = self.spell(sequence.ids[sequence.scored.index(True) :])
        return text if "ProbeAnswer" in text else ""


def normalize_calls(text: str) -> str:
    """Rewrite the JSON in tool calls so that equal calls are equal texts: keys sorted, and without ids."""
    decoder, parts, done = json.JSONDecoder(object_hook=_without_call_id), [], 0
    for brace in re.finditer("{", text):
        if brace.start() >= done:
            try:
                value, end = decoder.raw_decode(text, brace.start())
            except (ValueError, RecursionError):
                continue
            parts += [text[done : brace.start()], json.dumps(value, ensure_ascii=False, sort_keys=True)]
            done = end
    return "".join([*parts, text[done:]])


def _without_call_id(fields: dict[str, Any]) -> dict[str, Any]:
    is_call = {"name", "arguments"} <= fields.keys()  # an argument may be called `id` too
    return {name: value for name, value in fields.items() if not (is_call and name == "id")}
