"""The state of a sequence as it is generated: its tokens, whether it has ended, and its text."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from etude.data.text.masking import MASKS, InfillTokens
from etude.data.text.tokenizer import Tokenizer
from etude.errors import DataError
from etude.utils.logging import quote_data

_PART_OF_A_CHARACTER = "\ufffd"
_CONTEXT_TOKENS = 8  # of the prompt, decoded along with the new ones
_MASK = re.compile("({})".format("|".join(map(re.escape, MASKS.values()))))
_MODES = {mask: mode for mode, mask in MASKS.items()}


@dataclass(eq=False)
class Continuation:
    """One prompt and the tokens generated for it so far."""

    tokens: list[int]  # the prompt's, then the new ones
    prompt_length: int
    random: np.random.Generator
    tokenizer: Tokenizer
    stop_ids: Collection[int | None]
    stop_texts: Sequence[str]
    limit: int  # the most new tokens
    start: int = 0  # the first token that the model still sees

    def add(self, token: int) -> None:
        """Append the next generated token."""
        self.tokens.append(token)

    @property
    def visible(self) -> list[int]:
        """The tokens that the model still sees."""
        return self.tokens[self.start :]

    @property
    def most_tokens(self) -> int:
        """The length that it may reach."""
        return self.prompt_length + self.limit

    @property
    def ended(self) -> bool:
        """Whether it has reached its limit, a stop token or a stop text."""
        if len(self.tokens) - self.prompt_length >= self.limit or self.tokens[-1] in self.stop_ids:
            return True
        text = self._decode() if self.stop_texts else ""
        return any(stop in text for stop in self.stop_texts)

    @property
    def text(self) -> str:
        """The new text, without what stopped it."""
        text = self._decode()
        return text[: min((text.index(stop) for stop in self.stop_texts if stop in text), default=None)]

    @property
    def stable_text(self) -> str:
        """The part that no later token can change: no half of a character, and no start of a stop."""
        text = self.complete_text
        begun = [size for stop in self.stop_texts for size in range(len(stop)) if text.endswith(stop[:size])]
        return text[: len(text) - max(begun, default=0)]

    @property
    def complete_text(self) -> str:
        """The new text, without an unfinished character at its end."""
        return self.text.rstrip(_PART_OF_A_CHARACTER)

    def _decode(self) -> str:
        """Decode the new tokens after some of the prompt's, or the first could lose the space before it."""
        before = self.tokens[max(0, self.prompt_length - _CONTEXT_TOKENS) : self.prompt_length]
        new = [token for token in self.tokens[self.prompt_length :] if token not in self.stop_ids]
        head, whole = self.tokenizer.decode(before), self.tokenizer.decode(before + new)
        return whole[len(head) :] if whole.startswith(head) else self.tokenizer.decode(new)


def has_blanks(prompt: str) -> bool:
    """Return whether the prompt has a mask for an infilling model to fill."""
    return _MASK.search(prompt) is not None


class Filling:
    """One prompt's blanks, as an infilling model (GLM) fills them from left to right.

    Part A is the text with its masks, and Part B the fills. A prompt without a mask is continued as if it
    ended in a long one, and `text` is then only what is new. The texts mean what they do in a `Continuation`.
    """

    def __init__(self, prompt: str, blank: Continuation, context: int) -> None:
        """`blank` is an empty continuation, with the settings for each fill."""
        self._tokenizer, self._blank = blank.tokenizer, blank
        self.random, self.marks, self._context = blank.random, InfillTokens.of(blank.tokenizer), context
        self._continues = not has_blanks(prompt)
        pieces = _MASK.split(prompt + MASKS["long"] if self._continues else prompt)
        self._parts = pieces[::2]
        if not self._continues:  # the space before a mask is the first of its fill
            self._parts[:-1] = [part.removesuffix(" ") for part in self._parts[:-1]]
        first, *others = self._tokenizer.encode_pieces(self._parts, [True] + [False] * (len(self._parts) - 1))
        text, self._masks = list(first), list[int]()
        for mask, ids in zip(pieces[1::2], others, strict=True):
            self._masks.append(len(text))
            text += [self.marks.masks[_MODES[mask]], *ids]
        self._open_ended = pieces[-2] == MASKS["long"] and not pieces[-1].strip()
        self._text = text[: self._masks[-1] + 1] if self._open_ended else [*text, self.marks.end]
        self._first = max(0, len(self._text) + 1 - self._context)  # the first token of Part A
        if self._masks[0] < self._first:
            raise DataError(
                f"A prompt has {len(self._text) - self._masks[0]:,} tokens from its first mask on, "
                f"but the model reads at most {self._context - 1}: {quote_data(repr(prompt[:40]))}."
            )
        self.tokens = list(self._text)  # and then the new ones
        self._fills: list[Continuation] = []
        self._written, self._cut = 0, False  # of the span under way: its tokens, and whether it must end
        self.ended = False
        self.outgrown = False  # whether Part A has just changed, and must be read again
        self._next_blank()

    @property
    def most_tokens(self) -> int:
        """The length that it may reach."""
        return len(self._text) + len(self._masks) * self._blank.limit

    @property
    def earlier(self) -> list[int]:
        """The text that Part A has no room for."""
        return self._text[: self._first]

    @property
    def part_a(self) -> list[int]:
        """The tokens that the model reads in both directions: as much of the masked prompt as fits."""
        return [self.marks.start, *self._text[self._first :]]

    @property
    def newest(self) -> tuple[int, int, int]:
        """The token for the model to read next, its position, and its position in its span."""
        token = self._fills[-1].tokens[-1] if self._written else self.marks.span_start
        return token, 1 + self._masks[len(self._fills) - 1] - self._first, 1 + self._written

    def add(self, token: int) -> None:
        """Take the next token. A fill that is cut short is still read to its end, for later ones to see."""
        fill, last = self._fills[-1], len(self._fills) == len(self._masks)
        self.outgrown = False
        if not self._cut:
            fill.add(token)
            self.tokens.append(token)
            self._written += 1
        if self._cut or token in fill.stop_ids:
            self.ended = last
            if not last:
                self._next_blank()
            return
        no_room = self._written + 2 >= self._context
        if fill.ended or (no_room and not self._can_restart):
            self._cut, self.ended = True, last
        elif no_room:
            self._restart_span()

    @property
    def fills(self) -> list[str]:
        """The text of each blank so far. A prompt without a mask has none."""
        return [] if self._continues else [fill.complete_text.strip() for fill in self._fills]

    @property
    def text(self) -> str:
        """The result: the prompt with its blanks filled, or the new text alone if it had no mask."""
        return self._fills[-1].text if self._continues else self.complete_text

    @property
    def stable_text(self) -> str:
        """The start of the result that later tokens cannot change, and so is safe to stream."""
        return self._join(self._fills[-1].stable_text)

    @property
    def complete_text(self) -> str:
        """The result so far, without an unfinished character at its end."""
        return self._join(self._fills[-1].complete_text)

    def _join(self, newest: str) -> str:
        if self._continues:
            return newest
        fills = [*(fill.complete_text for fill in self._fills[:-1]), newest]
        text = "".join(part + fill for part, fill in zip(self._parts, fills, strict=False))
        return (text if self._parts[0] else text.lstrip(" ")) + (self._parts[-1] if self.ended else "")

    @property
    def _can_restart(self) -> bool:
        return self._open_ended and len(self._masks) == 1

    def _next_blank(self) -> None:
        done = len(self._fills)
        before = self._text[self._masks[done - 1] + 1 if done else 0 : self._masks[done]]
        before = self._fills[-1].tokens + before if done else before
        stops = {*self._blank.stop_ids, self.marks.span_end, self.marks.end}
        self._fills.append(replace(self._blank, tokens=before, prompt_length=len(before), stop_ids=stops))
        self._written, self._cut = 0, False

    def _restart_span(self) -> None:
        """Turn what the span wrote into text before a new span, since it has used up its positions."""
        self._text[-1:-1] = self._fills[-1].tokens[-self._written :]
        self._masks, self._first = [len(self._text) - 1], max(0, len(self._text) - max(1, self._context // 2))
        self._written, self.outgrown = 0, True


Generated = Continuation | Filling
