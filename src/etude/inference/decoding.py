"""Decoding: the forward passes that give the next logits of growing sequences, for each kind of model."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from etude.hf.backend.cache import OwnCache
from etude.inference.sequences import Continuation, Filling
from etude.model.backbone import ModelInput
from etude.model.cache import AppendingCache
from etude.model.kv_cache import KeyValueCache
from etude.model.layout import Layout, to_device
from etude.model.networks import TokenPredictor

_ENDING_TOKENS = 16


class Decoder(ABC):
    """Runs a network over a batch of growing sequences."""

    takes_new_rows = True  # while others are under way

    def __init__(self, network: TokenPredictor) -> None:
        self._network, self._device = network, network.device

    @abstractmethod
    def step(self, rows: list[Any], kept: list[int]) -> Tensor:
        """Return [rows, vocabulary] of logits for the next tokens.

        The first rows have each gained a token since the last step, where they were at the places `kept`.
        The others are new.
        """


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

    def step(self, rows: list[Continuation], kept: list[int]) -> Tensor:
        context = self._network.architecture.context
        inputs = _flatten([row.tokens[-context:] for row in rows], self._device)
        return self._network.logits(inputs.tokens, inputs.layout, inputs.output_positions)


def _fit_context(rows: list[Continuation], continuing: int, context: int) -> None:
    """Have a new row read as much as fits, and one that outgrew the context restart from its later half."""
    for index, row in enumerate(rows):
        if len(row.tokens) - row.start > context:
            row.start = len(row.tokens) - (max(1, context // 2) if index < continuing else context)


class _OwnCacheDecoder(Decoder):
    """Decodes with the cache of the `transformers` model itself, whose rows are padded on the left."""

    takes_new_rows = False

    def __init__(self, network: TokenPredictor) -> None:
        super().__init__(network)
        self._cache = OwnCache(network.hf_model)

    def step(self, rows: list[Continuation], kept: list[int]) -> Tensor:
        context = self._network.architecture.context
        if kept and self._cache.width < context:
            return self._cache.advance([row.tokens[-1] for row in rows], kept)
        _fit_context(rows, len(kept), context)
        return self._cache.read([row.visible for row in rows], self._device)


class _CachedDecoder(Decoder):
    """Decodes with Etude's key-value cache. The prompts of new rows share passes with the others' tokens."""

    def __init__(self, network: TokenPredictor) -> None:
        super().__init__(network)
        self._cache = KeyValueCache(self._device, network.architecture.rotary_switch)

    def step(self, rows: list[Continuation], kept: list[int]) -> Tensor:
        _fit_context(rows, len(kept), self._network.architecture.context)
        distinct, places = _merge_equal_rows(rows)
        states = []
        for layout, tokens, last in self._cache.passes(distinct):
            inputs = ModelInput(layout, tokens, output_positions=last)
            states.append(self._network.backbone(inputs, self._cache).hidden_states)
        logits = self._network.apply_head(torch.cat(states)).logits()
        return logits if len(distinct) == len(rows) else logits[to_device(np.array(places), self._device)]


def _merge_equal_rows(rows: list[Continuation]) -> tuple[dict[Hashable, list[int]], list[int]]:
    """Return the tokens of the rows that differ, by their keys in the cache, and each row's place there.

    The samples of one prompt are one row until they part.
    """
    distinct, places = dict[Hashable, list[int]](), []
    by_ending = defaultdict[Hashable, list[tuple[list[int], int]]](list)  # spares hashing all the tokens
    for row in rows:
        tokens = row.visible
        alike = by_ending[len(tokens), *tokens[-_ENDING_TOKENS:]]
        place = next((at for other, at in alike if other == tokens), len(distinct))
        if place == len(distinct):
            alike.append((tokens, place))
            distinct[row, row.start] = tokens
        places.append(place)
    return distinct, places


class _RelativeDecoder(Decoder):
    """Decodes with relative positions: a token sees as far back as a segment and its XL memory reach."""

    _cache: AppendingCache

    def step(self, rows: list[Continuation], kept: list[int]) -> Tensor:
        new = [tuple(row.tokens) for row in rows[len(kept) :]]
        prompts = {prompt: self._prefill(prompt) for prompt in dict.fromkeys(new)}
        parts = [self._advance(rows[: len(kept)], kept)] if kept else []
        caches, states = zip(*parts, *(prompts[prompt] for prompt in new), strict=True)
        self._cache = AppendingCache.stack(caches) if new else caches[0]
        return self._network.apply_head(torch.cat(states)).logits()

    def _advance(self, rows: list[Continuation], kept: list[int]) -> tuple[AppendingCache, Tensor]:
        cache = self._cache.keep_rows(kept).last(self._network.architecture.reach - 1)
        newest = np.array([(row.tokens[-1], len(row.tokens) - 1) for row in rows])
        tokens, positions = to_device(newest, self._device).T
        layout = Layout(len(tokens), 1, positions, causal=True)
        return cache, self._network.backbone(ModelInput(layout, tokens), cache).hidden_states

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

    _cache: AppendingCache

    def step(self, rows: list[Filling], kept: list[int]) -> Tensor:
        new = rows[len(kept) :]
        if new or any(row.outgrown for row in rows):
            firsts = {tuple(row.tokens): row for row in new}  # the samples of one prompt read it once
            prompts = {prompt: self._read_part_a(row) for prompt, row in firsts.items()}
            caches = [
                self._read_part_a(row) if row.outgrown else self._cache.keep_rows([at])
                for row, at in zip(rows, kept, strict=False)
            ]
            self._cache = AppendingCache.stack([*caches, *(prompts[tuple(row.tokens)] for row in new)])
        else:
            self._cache = self._cache.keep_rows(kept)
        tokens, positions, within = to_device(np.array([row.newest for row in rows]), self._device).T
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
    tokens, last = to_device(np.concatenate(rows), device), to_device(np.cumsum(lengths) - 1, device)
    return ModelInput(Layout.of(lengths, causal=True).to(device), tokens, output_positions=last)
