"""How each kind of model reads the prompts of a batch, and then their newest tokens."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor

from etude.inference.continuation import Continuation
from etude.inference.filling import Filling
from etude.model.cache import History, KeyValueCache
from etude.model.layout import Layout
from etude.model.networks import CausalLM, InfillingLM, TokenPredictor


class Reader(Protocol):
    """Both give [rows, vocabulary]: the logits of the next tokens."""

    def read(self, rows: list[Any]) -> Tensor: ...

    def advance(self, rows: list[Any], going_on: list[int]) -> Tensor: ...


def reader_for(network: TokenPredictor) -> Reader:
    if isinstance(network, InfillingLM):
        return _Infilling(network)
    if not isinstance(network, CausalLM):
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
    def __init__(self, network: CausalLM) -> None:
        self._network, self._device = network, network.device

    def read(self, rows: list[Continuation]) -> Tensor:
        context = self._network.architecture.context
        for row in rows:
            row.start = max(0, len(row.tokens) - context)
        self._cache = KeyValueCache(min(context, max(len(row.visible) + row.limit for row in rows)))
        return self._network.head(self._fill(rows, self._cache))

    def advance(self, rows: list[Continuation], going_on: list[int]) -> Tensor:
        """Feed each row's newest token. A row past the model's context starts again from its later half."""
        if len(going_on) < len(rows):
            rows = [rows[index] for index in going_on]
            self._cache.keep_rows(going_on)
        context = self._network.architecture.context
        lengths = [len(row.tokens) - row.start for row in rows]
        tokens = torch.tensor([row.tokens[-1] for row in rows], device=self._device)
        positions = torch.tensor([min(length, context) - 1 for length in lengths], device=self._device)
        hidden = self._network.transformer(tokens, Layout(len(rows), 1, positions, causal=True), self._cache)
        if full := [index for index, length in enumerate(lengths) if length > context]:
            for index in full:
                rows[index].start = len(rows[index].tokens) - max(1, context // 2)
            fresh = KeyValueCache(self._cache.capacity)
            hidden[full] = self._fill([rows[index] for index in full], fresh)
            self._cache.replace_rows(full, fresh)
        return self._network.head(hidden)

    def _fill(self, rows: list[Continuation], cache: KeyValueCache) -> Tensor:
        """The state of each row's last token. The samples of one prompt read it once."""
        places: dict[tuple[int, ...], int] = {}
        copies = [places.setdefault(tuple(row.visible), len(places)) for row in rows]
        tokens, layout, last = _flatten(list(places), self._device)
        hidden = self._network.transformer(tokens, layout, cache, wanted=last)
        if len(places) < len(rows):
            cache.keep_rows(copies)
        return hidden[copies]


class _Remembering:
    """With relative positions. Each token sees as far back as a segment and its memory reach together."""

    def __init__(self, network: CausalLM) -> None:
        self._network, self._window = network, network.architecture.reach

    def read(self, rows: list[Continuation]) -> Tensor:
        prompts = {prompt: self._read_one(prompt) for prompt in dict.fromkeys(tuple(r.tokens) for r in rows)}
        histories, states = zip(*(prompts[tuple(row.tokens)] for row in rows), strict=True)
        self._history = History.stacked(histories)
        return self._network.head(torch.cat(states))

    def advance(self, rows: list[Continuation], going_on: list[int]) -> Tensor:
        history = self._history if len(going_on) == len(rows) else self._history.part(going_on)
        self._history = history.last(self._window - 1)
        newest = [(rows[index].tokens[-1], len(rows[index].tokens) - 1) for index in going_on]
        tokens, positions = torch.tensor(newest, device=self._network.device).T
        layout = Layout(len(tokens), 1, positions, causal=True)
        return self._network.head(self._network.transformer(tokens, layout, self._history))

    def _read_one(self, prompt: Sequence[int]) -> tuple[History, Tensor]:
        architecture, device = self._network.architecture, self._network.device
        history = History(device, self._window)
        unseen = max(0, len(prompt) - architecture.layers * self._window)  # even through every layer
        for start in range(unseen, len(prompt), architecture.context):
            tokens, layout, last = _flatten([prompt[start : start + architecture.context]], device)
            history, layout = (
                history.last(self._window - 1),
                replace(layout, positions=layout.positions + start),
            )
            hidden = self._network.transformer(tokens, layout, history, wanted=last)
        return history, hidden


class _Infilling:
    """Part A is read once, in both directions. Then each row reads one token of Part B a pass."""

    def __init__(self, network: InfillingLM) -> None:
        self._network, self._device = network, network.device

    def read(self, rows: list[Filling]) -> Tensor:
        firsts = {tuple(row.tokens): row for row in rows}  # the samples of one prompt read it once
        histories = {prompt: self._read_part_a(row) for prompt, row in firsts.items()}
        self._history = History.stacked([histories[tuple(row.tokens)] for row in rows])
        return self._read_newest(rows)

    def advance(self, rows: list[Filling], going_on: list[int]) -> Tensor:
        if len(going_on) < len(rows) or any(row.outgrown for row in rows):
            self._history = History.stacked(
                [
                    self._read_part_a(rows[at]) if rows[at].outgrown else self._history.part([at])
                    for at in going_on
                ]
            )
        return self._read_newest([rows[index] for index in going_on])

    def _read_newest(self, rows: list[Filling]) -> Tensor:
        tokens, positions, within = torch.tensor([row.newest for row in rows], device=self._device).T
        layout = Layout(len(rows), 1, positions, causal=True, span_positions=within)
        return self._network.head(self._network.transformer(tokens, layout, self._history))

    def _read_part_a(self, row: Filling) -> History:
        """A model with memory first reads the text before it, a segment at a time."""
        architecture, history = self._network.architecture, History(self._device)
        length, earlier = max(1, architecture.context - 2), row.earlier if architecture.memory else []
        for stop in range(len(earlier), 0, -length)[: architecture.layers][::-1]:
            mark = len(history)
            self._read_whole([row.marks.start, *earlier[max(0, stop - length) : stop]], history)
            history = history.as_memory(
                [at for at in range(len(history)) if at != mark][-architecture.memory :]
            )
        self._read_whole(row.part_a, history)
        return history

    def _read_whole(self, row: list[int], history: History) -> None:
        tokens, layout, last = _flatten([row], self._device)
        self._network.transformer(tokens, replace(layout, causal=False), history, wanted=last)


def _flatten(rows: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, Layout, Tensor]:
    """The tokens, their layout, and the place of each row's last."""
    lengths = [len(row) for row in rows]
    tokens = torch.tensor([token for row in rows for token in row], device=device)
    last = torch.tensor(lengths, device=device).cumsum(0) - 1
    return tokens, Layout.of(lengths, causal=True).to(device), last
