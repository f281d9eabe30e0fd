"""One prompt's continuation, as it grows."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from etude.data.tokenizer import Tokenizer

_PART_OF_A_CHARACTER = "\ufffd"
_CONTEXT_TOKENS = 8


@dataclass
class Continuation:
    tokens: list[int]  # the prompt's, then the new ones
    prompt_length: int
    random: np.random.Generator
    tokenizer: Tokenizer
    stop_ids: Collection[int | None]
    stop_texts: Sequence[str]
    limit: int  # the most new tokens
    start: int = 0  # the first token that the model still sees

    def add(self, token: int) -> None:
        self.tokens.append(token)

    @property
    def visible(self) -> list[int]:
        return self.tokens[self.start :]

    @property
    def ended(self) -> bool:
        if len(self.tokens) - self.prompt_length >= self.limit or self.tokens[-1] in self.stop_ids:
            return True
        text = self._decoded() if self.stop_texts else ""
        return any(stop in text for stop in self.stop_texts)

    @property
    def text(self) -> str:
        """Without what stopped it."""
        text = self._decoded()
        return text[: min((text.index(stop) for stop in self.stop_texts if stop in text), default=None)]

    @property
    def settled_text(self) -> str:
        """The part that no later token can change: no half of a character, and no start of a stop."""
        text = self.whole_characters
        begun = [size for stop in self.stop_texts for size in range(len(stop)) if text.endswith(stop[:size])]
        return text[: len(text) - max(begun, default=0)]

    @property
    def whole_characters(self) -> str:
        return self.text.rstrip(_PART_OF_A_CHARACTER)

    def _decoded(self) -> str:
        """Decoded alone, the first new token could lose the space before it."""
        before = self.tokens[max(0, self.prompt_length - _CONTEXT_TOKENS) : self.prompt_length]
        new = [token for token in self.tokens[self.prompt_length :] if token not in self.stop_ids]
        head, whole = self.tokenizer.decode(before), self.tokenizer.decode(before + new)
        return whole[len(head) :] if whole.startswith(head) else self.tokenizer.decode(new)
