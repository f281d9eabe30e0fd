"""Conversations as tokens, through a tokenizer's chat template."""

from collections.abc import Mapping, Sequence
from datetime import date
from functools import cached_property
from typing import Any

from etude.data.prefixes import common_length
from etude.data.spans import Extent
from etude.data.tokenizer import Tokenizer
from etude.errors import DataError, ModelError
from etude.privacy import quoted

Message = Mapping[str, Any]  # `role` and `content`

# It needs no new token, so it can be learned with the tables frozen.
_OWN_TEMPLATE = (
    "{% for message in messages %}{{ '### ' + message['role'] | capitalize + '\n' + message['content'] }}"
    "{{ eos_token + '\n' if message['role'] == 'assistant' else '\n\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '### Assistant\n' }}{% endif %}"
)
_STAND_IN = "An answer"
_ANY_DAY = date(2025, 1, 1)  # a template that prints today's would change a run that continues tomorrow


def ready_for_chat(tokenizer: Tokenizer) -> Tokenizer:
    """With a template, and with the token that ends an answer as its end token."""
    if not tokenizer.settings.get("chat_template"):
        opening = "{{ bos_token }}" if tokenizer.frame[0] else ""
        return tokenizer.with_settings(chat_template=opening + _OWN_TEMPLATE)
    stop = Chat(tokenizer).stop_token
    return tokenizer.with_settings(eos_token=stop) if stop else tokenizer


class Chat:
    def __init__(self, tokenizer: Tokenizer) -> None:
        if not tokenizer.settings.get("chat_template"):
            raise ModelError("The tokenizer has no chat template. `etude train instruct` gives a model one.")
        self._tokenizer = tokenizer

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """Up to where the next answer begins."""
        return self._encode(messages, self._render(messages, opened=True), [], opened=True)[0]

    def example(self, messages: Sequence[Message]) -> tuple[list[int], list[bool]]:
        """The tokens, and whether each is part of an answer or the token that ends one."""
        stop = self.stop_token or self._tokenizer.special_token("eos") or ""
        text, answers = self._render(messages), []
        for index, message in enumerate(messages):
            if message["role"] == "assistant" and index:
                prompt = self._render(messages[:index], opened=True)
                # A template may write earlier turns differently once others follow.
                start = (
                    len(prompt) if text.startswith(prompt) else self._extent(messages, index, text, False)[0]
                )
                end = _after(text, message["content"].strip(), start)
                if not self.stop_token:  # a template that only starts the next turn
                    text = text[:end] + stop if index == len(messages) - 1 else text
                answers.append((start, _after(text, stop, end) if self.stop_token else end))
        if answers and not self.stop_token:
            answers[-1] = answers[-1][0], len(text)
        ids, scored = self._encode(messages, text, answers)
        length = max((index + 1 for index, counts in enumerate(scored) if counts), default=0)
        return ids[:length], scored[:length]

    @cached_property
    def stop_token(self) -> str | None:
        """The special token that the template puts after an answer."""
        text = self._render([{"role": "user", "content": "?"}, {"role": "assistant", "content": _STAND_IN}])
        rest = text.rpartition(_STAND_IN)[2].lstrip()
        specials = self._tokenizer.special_tokens.values()
        return max((token for token in specials if rest.startswith(token)), key=len, default=None)

    def _encode(
        self, messages: Sequence[Message], text: str, answers: Sequence[Extent], opened: bool = False
    ) -> tuple[list[int], list[bool]]:
        """The template's special tokens are recognised. One that a message spells out stays text."""
        tokenizer, specials = self._tokenizer, self._tokenizer.special_tokens
        spelled = [
            self._extent(messages, index, text, opened)
            for index, message in enumerate(messages)
            if any(token in message["content"] for token in specials.values())
        ]
        encoding, ids, scored = tokenizer.backend.encode(text, add_special_tokens=False), [], []
        for id_, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            is_text = id_ in specials and any(first <= start and end <= last for first, last in spelled)
            pieces = tokenizer.encode_pieces([specials[id_]], [False])[0] if is_text else [id_]
            ids += pieces
            in_answer = any(first < max(end, start + 1) and start < last for first, last in answers)
            scored += [in_answer] * len(pieces)
        return ids, scored

    def _extent(self, messages: Sequence[Message], index: int, text: str, opened: bool) -> Extent:
        """Where a message's content is: what changes in the text when that does."""
        changed = [*messages[:index], {**messages[index], "content": "\0"}, *messages[index + 1 :]]
        other = self._render(changed, opened)
        return common_length([text, other]), len(text) - common_length([text[::-1], other[::-1]])

    def _render(self, messages: Sequence[Message], opened: bool = False) -> str:
        try:
            return self._renderer.apply_chat_template(
                list(messages), tokenize=False, add_generation_prompt=opened, strftime_now=_ANY_DAY.strftime
            )
        except Exception as error:  # a template may raise anything
            raise DataError(f"the chat template refuses the conversation: {quoted(str(error))}") from None

    @cached_property
    def _renderer(self) -> Any:
        from transformers import PreTrainedTokenizerFast

        tokens = {
            f"{role}_token": self._tokenizer.special_token(role) for role in ("bos", "eos", "pad", "unk")
        }
        template = self._tokenizer.settings["chat_template"]
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}
        return PreTrainedTokenizerFast(
            tokenizer_object=self._tokenizer.backend, chat_template=template, **tokens
        )


def _after(text: str, part: str, start: int) -> int:
    """A template may rewrite a message, dropping its reasoning, say."""
    found = text.find(part, start)
    return start if found < 0 else found + len(part)
