"""Decoding: the state of each sequence as it grows, and the forward passes that give its next logits."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from etude.data.text.masking import MASKS, InfillTokens
from etude.data.text.tokenizer import Tokenizer
from etude.errors import DataError
from etude.hf.backend.cache import OwnCache
from etude.model.backbone import ModelInput
from etude.model.cache import AppendingCache, KeyValueCache
from etude.model.layout import Layout
from etude.model.networks import TokenPredictor
from etude.utils.logging import quote_data

_PART_OF_A_CHARACTER = "\ufffd"
_CONTEXT_TOKENS = 8  # of the prompt, decoded along with the new ones
_MASK = re.compile("({})".format("|".join(map(re.escape, MASKS.values()))))
_MODES = {mask: mode for mode, mask in MASKS.items()}


@dataclass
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


class Decoder(ABC):
    """Runs a network over a batch of growing sequences."""

    def __init__(self, network: TokenPredictor) -> None:
        self._network, self._device = network, network.device

    @abstractmethod
    def read(self, rows: list[Any]) -> Tensor:
        """Read the prompts, and return [rows, vocabulary] of logits for their next tokens."""

    @abstractmethod
    def advance(self, rows: list[Any], unfinished: list[int]) -> Tensor:
        """Read the newest token of each `unfinished` row, and return the logits for those rows alone."""


def build_decoder(network: TokenPredictor) -> Decoder:
    """Return the decoder that suits the network."""
    if network.fills_blanks:
        return _InfillingDecoder(network)
    if network.capabilities.own_cache:
        return _OwnCacheDecoder(network)
    if not (network.capabilities.kv_cache and network.capabilities.separate_head):
        return _UncachedDecoder(network)
    is_relative = network.architecture.positions == "relative"
    return _RelativeDecoder(network) if is_relative else _CachedDecoder(network)


class _UncachedDecoder(Decoder):
    """Reads each whole sequence again at every step, for a backbone that has no key-value cache."""

    def read(self, rows: list[Continuation]) -> Tensor:
        for row in rows:
            row.start = max(0, len(row.tokens) - self._network.architecture.context)
        inputs = _flatten([row.visible for row in rows], self._device)
        return self._network.logits(inputs.tokens, inputs.layout, inputs.output_positions)

    def advance(self, rows: list[Continuation], unfinished: list[int]) -> Tensor:
        return self.read([rows[index] for index in unfinished])


class _OwnCacheDecoder(Decoder):
    """Decodes with the cache of the `transformers` model itself, whose rows are padded on the left."""

    def read(self, rows: list[Continuation]) -> Tensor:
        for row in rows:
            row.start = max(0, len(row.tokens) - self._network.architecture.context)
        self._cache = OwnCache(self._network.hf_model)
        return self._cache.read([row.visible for row in rows], self._device)

    def advance(self, rows: list[Continuation], unfinished: list[int]) -> Tensor:
        """Feed each row's newest token. A row past the model's context starts again from its later half."""
        rows, context = [rows[index] for index in unfinished], self._network.architecture.context
        if self._cache.width < context:
            return self._cache.advance([row.tokens[-1] for row in rows], unfinished)
        for row in rows:
            if len(row.visible) > context:
                row.start = len(row.tokens) - max(1, context // 2)
        return self._cache.read([row.visible for row in rows], self._device)


class _CachedDecoder(Decoder):
    """Decodes with a key-value cache."""

    def read(self, rows: list[Continuation]) -> Tensor:
        context = self._network.architecture.context
        for row in rows:
            row.start = max(0, len(row.tokens) - context)
        self._cache = KeyValueCache(min(context, max(len(row.visible) + row.limit for row in rows)))
        return self._network.apply_head(self._prefill(rows, self._cache)).logits()

    def advance(self, rows: list[Continuation], unfinished: list[int]) -> Tensor:
        """Feed each row's newest token. A row past the model's context starts again from its later half."""
        if len(unfinished) < len(rows):
            rows = [rows[index] for index in unfinished]
            self._cache.keep_rows(unfinished)
        context = self._network.architecture.context
        lengths = [len(row.tokens) - row.start for row in rows]
        tokens = torch.tensor([row.tokens[-1] for row in rows], device=self._device)
        positions = torch.tensor([min(length, context) - 1 for length in lengths], device=self._device)
        inputs = ModelInput(Layout(len(rows), 1, positions, causal=True), tokens)
        hidden = self._network.backbone(inputs, self._cache).hidden_states
        switch = self._network.architecture.rotary_switch  # a row just past it needs new keys too
        if full := [index for index, length in enumerate(lengths) if length - 1 in (context, switch)]:
            for index in full:
                if lengths[index] > context:
                    rows[index].start = len(rows[index].tokens) - max(1, context // 2)
            fresh = KeyValueCache(self._cache.capacity)
            hidden[full] = self._prefill([rows[index] for index in full], fresh)
            self._cache.replace_rows(full, fresh)
        return self._network.apply_head(hidden).logits()

    def _prefill(self, rows: list[Continuation], cache: KeyValueCache) -> Tensor:
        """Fill the cache, and return each row's last hidden state. The samples of one prompt read it once."""
        places: dict[tuple[int, ...], int] = {}
        copies = [places.setdefault(tuple(row.visible), len(places)) for row in rows]
        hidden = self._network.backbone(_flatten(list(places), self._device), cache).hidden_states
        if len(places) < len(rows):
            cache.keep_rows(copies)
        return hidden[copies]


class _RelativeDecoder(Decoder):
    """Decodes with relative positions: a token sees as far back as a segment and its XL memory reach."""

    def read(self, rows: list[Continuation]) -> Tensor:
        prompts = {prompt: self._prefill(prompt) for prompt in dict.fromkeys(tuple(r.tokens) for r in rows)}
        caches, states = zip(*(prompts[tuple(row.tokens)] for row in rows), strict=True)
        self._cache = AppendingCache.stack(caches)
        return self._network.apply_head(torch.cat(states)).logits()

    def advance(self, rows: list[Continuation], unfinished: list[int]) -> Tensor:
        cache = self._cache if len(unfinished) == len(rows) else self._cache.select(unfinished)
        self._cache = cache.last(self._network.architecture.reach - 1)
        newest = [(rows[index].tokens[-1], len(rows[index].tokens) - 1) for index in unfinished]
        tokens, positions = torch.tensor(newest, device=self._device).T
        layout = Layout(len(tokens), 1, positions, causal=True)
        hidden = self._network.backbone(ModelInput(layout, tokens), self._cache).hidden_states
        return self._network.apply_head(hidden).logits()

    def _prefill(self, prompt: Sequence[int]) -> tuple[AppendingCache, Tensor]:
        architecture = self._network.architecture
        cache = AppendingCache(self._device, architecture.reach)
        unseen = max(0, len(prompt) - architecture.layers * architecture.reach)  # even through every layer
        for start in range(unseen, len(prompt), architecture.context):
            inputs = _flatten([prompt[start : start + architecture.context]], self._device)
            layout = replace(inputs.layout, positions=inputs.layout.positions + start)
            cache = cache.last(architecture.reach - 1)
            hidden = self._network.backbone(replace(inputs, layout=layout), cache).hidden_states
        return cache, hidden


class _InfillingDecoder(Decoder):
    """Part A is read once, in both directions. Then each row reads one token of Part B a pass."""

    def read(self, rows: list[Filling]) -> Tensor:
        firsts = {tuple(row.tokens): row for row in rows}  # the samples of one prompt read it once
        caches = {prompt: self._read_part_a(row) for prompt, row in firsts.items()}
        self._cache = AppendingCache.stack([caches[tuple(row.tokens)] for row in rows])
        return self._read_newest(rows)

    def advance(self, rows: list[Filling], unfinished: list[int]) -> Tensor:
        if len(unfinished) < len(rows) or any(row.outgrown for row in rows):
            caches = [
                self._read_part_a(rows[at]) if rows[at].outgrown else self._cache.select([at])
                for at in unfinished
            ]
            self._cache = AppendingCache.stack(caches)
        return self._read_newest([rows[index] for index in unfinished])

    def _read_newest(self, rows: list[Filling]) -> Tensor:
        tokens, positions, within = torch.tensor([row.newest for row in rows], device=self._device).T
        layout = Layout(len(rows), 1, positions, causal=True, span_positions=within)
        hidden = self._network.backbone(ModelInput(layout, tokens), self._cache).hidden_states
        return self._network.apply_head(hidden).logits()

    def _read_part_a(self, row: Filling) -> AppendingCache:
        """Read Part A. A model with XL memory first reads the text before it, a segment at a time."""
        architecture, cache = self._network.architecture, AppendingCache(self._device)
        length, earlier = max(1, architecture.context - 2), row.earlier if architecture.memory else []
        for stop in range(len(earlier), 0, -length)[: architecture.layers][::-1]:
            mark = len(cache)
            self._read_whole([row.marks.start, *earlier[max(0, stop - length) : stop]], cache)
            cache = cache.as_memory([at for at in range(len(cache)) if at != mark][-architecture.memory :])
        self._read_whole(row.part_a, cache)
        return cache

    def _read_whole(self, row: list[int], cache: AppendingCache) -> None:
        inputs = _flatten([row], self._device)
        self._network.backbone(replace(inputs, layout=replace(inputs.layout, causal=False)), cache)


def _flatten(rows: Sequence[Sequence[int]], device: torch.device) -> ModelInput:
    """Batch rows of tokens, with an output at each row's last."""
    lengths = [len(row) for row in rows]
    tokens = torch.tensor([token for row in rows for token in row], device=device)
    last = torch.tensor(lengths, device=device).cumsum(0) - 1
    return ModelInput(Layout.of(lengths, causal=True).to(device), tokens, output_positions=last)
