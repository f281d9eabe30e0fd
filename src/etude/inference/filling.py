"""One prompt's blanks, as an infilling model fills them from left to right."""

import re
from dataclasses import replace

from etude.data.infilling import MASKS, Marks
from etude.errors import DataError
from etude.inference.continuation import Continuation
from etude.privacy import quoted

_MASK = re.compile("({})".format("|".join(map(re.escape, MASKS.values()))))
_MODES = {mask: mode for mode, mask in MASKS.items()}


def has_blanks(prompt: str) -> bool:
    return _MASK.search(prompt) is not None


class Filling:
    """A prompt without a mask is continued as if it ended in a long one. `text` is then only what is new."""

    def __init__(self, prompt: str, blank: Continuation, context: int) -> None:
        """`blank` is empty, and has the settings for each fill."""
        self._tokenizer, self._blank = blank.tokenizer, blank
        self.random, self.marks, self._context = blank.random, Marks.of(blank.tokenizer), context
        self._continues = not has_blanks(prompt)
        pieces = _MASK.split(prompt + MASKS["long"] * self._continues)
        # The space before a mask is the first of its fill.
        self._parts = [
            *(part.removesuffix(" " * (not self._continues)) for part in pieces[:-1:2]),
            pieces[-1],
        ]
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
                f"but the model reads at most {self._context - 1}: {quoted(repr(prompt[:40]))}."
            )
        self.tokens = list(self._text)  # and then the new ones
        self._fills: list[Continuation] = []
        self._written, self._cut = 0, False  # of the span under way: its tokens, and whether it must end
        self.ended = self.outgrown = False
        self._next_blank()

    @property
    def earlier(self) -> list[int]:
        """The text that Part A has no room for."""
        return self._text[: self._first]

    @property
    def part_a(self) -> list[int]:
        return [self.marks.start, *self._text[self._first :]]

    @property
    def newest(self) -> tuple[int, int, int]:
        """The token for the model to read next, its position, and its position in its span."""
        token = self._fills[-1].tokens[-1] if self._written else self.marks.span_start
        return token, 1 + self._masks[len(self._fills) - 1] - self._first, 1 + self._written

    def add(self, token: int) -> None:
        """A fill that is cut short is still read to its end, so that later ones see all of it."""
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
        if fill.ended or (no_room and not self._goes_on):
            self._cut, self.ended = True, last
        elif no_room:
            self._move_on()

    @property
    def fills(self) -> list[str]:
        return [] if self._continues else [fill.whole_characters.strip() for fill in self._fills]

    @property
    def text(self) -> str:
        return self._fills[-1].text if self._continues else self.whole_characters

    @property
    def settled_text(self) -> str:
        return self._joined(self._fills[-1].settled_text)

    @property
    def whole_characters(self) -> str:
        return self._joined(self._fills[-1].whole_characters)

    def _joined(self, newest: str) -> str:
        if self._continues:
            return newest
        fills = [*(fill.whole_characters for fill in self._fills[:-1]), newest]
        text = "".join(part + fill for part, fill in zip(self._parts, fills, strict=False))
        return (text if self._parts[0] else text.lstrip(" ")) + (self._parts[-1] if self.ended else "")

    @property
    def _goes_on(self) -> bool:
        return self._open_ended and len(self._masks) == 1

    def _next_blank(self) -> None:
        done = len(self._fills)
        before = self._text[self._masks[done - 1] + 1 if done else 0 : self._masks[done]]
        before = self._fills[-1].tokens + before if done else before
        stops = {*self._blank.stop_ids, self.marks.span_end, self.marks.end}
        self._fills.append(replace(self._blank, tokens=before, prompt_length=len(before), stop_ids=stops))
        self._written, self._cut = 0, False

    def _move_on(self) -> None:
        """The span has used its positions, so what it wrote becomes text before a new one."""
        self._text[-1:-1] = self._fills[-1].tokens[-self._written :]
        self._masks, self._first = [len(self._text) - 1], max(0, len(self._text) - max(1, self._context // 2))
        self._written, self.outgrown = 0, True
