"""How each kind of model reads the prompts of a batch, and then their newest tokens.

One prompt's continuation, as it grows.

One prompt's blanks, as an infilling model fills them from left to right.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from etude.data.text.masking import MASKS, InfillTokens
from etude.data.text.tokenizer import Tokenizer
from etude.errors import DataError
from etude.model.backbone import ModelInput
from etude.model.cache import AppendingCache, KeyValueCache
from etude.model.layout import Layout
from etude.model.networks import TokenPredictor
from etude.utils.logging import quote_data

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
    def stable_text(self) -> str:
        """The part that no later token can change: no half of a character, and no start of a stop."""
        text = self.complete_text
        begun = [size for stop in self.stop_texts for size in range(len(stop)) if text.endswith(stop[:size])]
        return text[: len(text) - max(begun, default=0)]

    @property
    def complete_text(self) -> str:
        return self.text.rstrip(_PART_OF_A_CHARACTER)

    def _decoded(self) -> str:
        """Decoded alone, the first new token could lose the space before it."""
        before = self.tokens[max(0, self.prompt_length - _CONTEXT_TOKENS) : self.prompt_length]
        new = [token for token in self.tokens[self.prompt_length :] if token not in self.stop_ids]
        head, whole = self.tokenizer.decode(before), self.tokenizer.decode(before + new)
        return whole[len(head) :] if whole.startswith(head) else self.tokenizer.decode(new)


_MASK = re.compile("({})".format("|".join(map(re.escape, MASKS.values()))))
_MODES = {mask: mode for mode, mask in MASKS.items()}


def has_blanks(prompt: str) -> bool:
    return _MASK.search(prompt) is not None


class Filling:
    """A prompt without a mask is continued as if it ended in a long one. `text` is then only what is new."""

    def __init__(self, prompt: str, blank: Continuation, context: int) -> None:
        """`blank` is empty, and has the settings for each fill."""
        self._tokenizer, self._blank = blank.tokenizer, blank
        self.random, self.marks, self._context = blank.random, InfillTokens.of(blank.tokenizer), context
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
                f"but the model reads at most {self._context - 1}: {quote_data(repr(prompt[:40]))}."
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
        return [] if self._continues else [fill.complete_text.strip() for fill in self._fills]

    @property
    def text(self) -> str:
        return self._fills[-1].text if self._continues else self.complete_text

    @property
    def stable_text(self) -> str:
        return self._joined(self._fills[-1].stable_text)

    @property
    def complete_text(self) -> str:
        return self._joined(self._fills[-1].complete_text)

    def _joined(self, newest: str) -> str:
        if self._continues:
            return newest
        fills = [*(fill.complete_text for fill in self._fills[:-1]), newest]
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


class Decoder(Protocol):
    """Both give [rows, vocabulary]: the logits of the next tokens."""

    def read(self, rows: list[Any]) -> Tensor: ...

    def advance(self, rows: list[Any], going_on: list[int]) -> Tensor: ...


def build_decoder(network: TokenPredictor) -> Decoder:
    if network.fills_blanks:
        return _Infilling(network)
    if not (network.capabilities.kv_cache and network.capabilities.separate_head):
        return _Uncached(network)
    return _Remembering(network) if network.architecture.positions == "relative" else _Cached(network)


class _Uncached:
    def __init__(self, network: TokenPredictor) -> None:
        self._network = network

    def read(self, rows: list[Continuation]) -> Tensor:
        for row in rows:
            row.start = max(0, len(row.tokens) - self._network.architecture.context)
        return self._network.logits(*_flatten([row.visible for row in rows], self._network.device))

    def advance(self, rows: list[Continuation], going_on: list[int]) -> Tensor:
        return self.read([rows[index] for index in going_on])


class _Cached:
    def __init__(self, network: TokenPredictor) -> None:
        self._network, self._device = network, network.device

    def read(self, rows: list[Continuation]) -> Tensor:
        context = self._network.architecture.context
        for row in rows:
            row.start = max(0, len(row.tokens) - context)
        self._cache = KeyValueCache(min(context, max(len(row.visible) + row.limit for row in rows)))
        return self._network.apply_head(self._fill(rows, self._cache)).logits()

    def advance(self, rows: list[Continuation], going_on: list[int]) -> Tensor:
        """Feed each row's newest token. A row past the model's context starts again from its later half."""
        if len(going_on) < len(rows):
            rows = [rows[index] for index in going_on]
            self._cache.keep_rows(going_on)
        context = self._network.architecture.context
        lengths = [len(row.tokens) - row.start for row in rows]
        tokens = torch.tensor([row.tokens[-1] for row in rows], device=self._device)
        positions = torch.tensor([min(length, context) - 1 for length in lengths], device=self._device)
        hidden = self._network.backbone(
            ModelInput(Layout(len(rows), 1, positions, causal=True), tokens), self._cache
        ).hidden_states
        if full := [index for index, length in enumerate(lengths) if length > context]:
            for index in full:
                rows[index].start = len(rows[index].tokens) - max(1, context // 2)
            fresh = KeyValueCache(self._cache.capacity)
            hidden[full] = self._fill([rows[index] for index in full], fresh)
            self._cache.replace_rows(full, fresh)
        return self._network.apply_head(hidden).logits()

    def _fill(self, rows: list[Continuation], cache: KeyValueCache) -> Tensor:
        """The state of each row's last token. The samples of one prompt read it once."""
        places: dict[tuple[int, ...], int] = {}
        copies = [places.setdefault(tuple(row.visible), len(places)) for row in rows]
        tokens, layout, last = _flatten(list(places), self._device)
        hidden = self._network.backbone(
            ModelInput(layout, tokens, output_positions=last), cache
        ).hidden_states
        if len(places) < len(rows):
            cache.keep_rows(copies)
        return hidden[copies]


class _Remembering:
    """With relative positions. Each token sees as far back as a segment and its memory reach together."""

    def __init__(self, network: TokenPredictor) -> None:
        self._network, self._window = network, network.architecture.reach

    def read(self, rows: list[Continuation]) -> Tensor:
        prompts = {prompt: self._read_one(prompt) for prompt in dict.fromkeys(tuple(r.tokens) for r in rows)}
        histories, states = zip(*(prompts[tuple(row.tokens)] for row in rows), strict=True)
        self._history = AppendingCache.stack(histories)
        return self._network.apply_head(torch.cat(states)).logits()

    def advance(self, rows: list[Continuation], going_on: list[int]) -> Tensor:
        history = self._history if len(going_on) == len(rows) else self._history.select(going_on)
        self._history = history.last(self._window - 1)
        newest = [(rows[index].tokens[-1], len(rows[index].tokens) - 1) for index in going_on]
        tokens, positions = torch.tensor(newest, device=self._network.device).T
        layout = Layout(len(tokens), 1, positions, causal=True)
        hidden = self._network.backbone(ModelInput(layout, tokens), self._history).hidden_states
        return self._network.apply_head(hidden).logits()

    def _read_one(self, prompt: Sequence[int]) -> tuple[AppendingCache, Tensor]:
        architecture, device = self._network.architecture, self._network.device
        history = AppendingCache(device, self._window)
        unseen = max(0, len(prompt) - architecture.layers * self._window)  # even through every layer
        for start in range(unseen, len(prompt), architecture.context):
            tokens, layout, last = _flatten([prompt[start : start + architecture.context]], device)
            history, layout = (
                history.last(self._window - 1),
                replace(layout, positions=layout.positions + start),
            )
            hidden = self._network.backbone(
                ModelInput(layout, tokens, output_positions=last), history
            ).hidden_states
        return history, hidden


class _Infilling:
    """Part A is read once, in both directions. Then each row reads one token of Part B a pass."""

    def __init__(self, network: TokenPredictor) -> None:
        self._network, self._device = network, network.device

    def read(self, rows: list[Filling]) -> Tensor:
        firsts = {tuple(row.tokens): row for row in rows}  # the samples of one prompt read it once
        histories = {prompt: self._read_part_a(row) for prompt, row in firsts.items()}
        self._history = AppendingCache.stack([histories[tuple(row.tokens)] for row in rows])
        return self._read_newest(rows)

    def advance(self, rows: list[Filling], going_on: list[int]) -> Tensor:
        if len(going_on) < len(rows) or any(row.outgrown for row in rows):
            self._history = AppendingCache.stack(
                [
                    self._read_part_a(rows[at]) if rows[at].outgrown else self._history.select([at])
                    for at in going_on
                ]
            )
        return self._read_newest([rows[index] for index in going_on])

    def _read_newest(self, rows: list[Filling]) -> Tensor:
        tokens, positions, within = torch.tensor([row.newest for row in rows], device=self._device).T
        layout = Layout(len(rows), 1, positions, causal=True, span_positions=within)
        hidden = self._network.backbone(ModelInput(layout, tokens), self._history).hidden_states
        return self._network.apply_head(hidden).logits()

    def _read_part_a(self, row: Filling) -> AppendingCache:
        """A model with memory first reads the text before it, a segment at a time."""
        architecture, history = self._network.architecture, AppendingCache(self._device)
        length, earlier = max(1, architecture.context - 2), row.earlier if architecture.memory else []
        for stop in range(len(earlier), 0, -length)[: architecture.layers][::-1]:
            mark = len(history)
            self._read_whole([row.marks.start, *earlier[max(0, stop - length) : stop]], history)
            history = history.as_memory(
                [at for at in range(len(history)) if at != mark][-architecture.memory :]
            )
        self._read_whole(row.part_a, history)
        return history

    def _read_whole(self, row: list[int], history: AppendingCache) -> None:
        tokens, layout, last = _flatten([row], self._device)
        self._network.backbone(
            ModelInput(replace(layout, causal=False), tokens, output_positions=last), history
        )


def _flatten(rows: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, Layout, Tensor]:
    """The tokens, their layout, and the place of each row's last."""
    lengths = [len(row) for row in rows]
    tokens = torch.tensor([token for row in rows for token in row], device=device)
    last = torch.tensor(lengths, device=device).cumsum(0) - 1
    return tokens, Layout.of(lengths, causal=True).to(device), last
