"""Continuing prompts, in batches, with a key-value cache."""

import secrets
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from etude.data.chat import Chat
from etude.data.prompts import Prompt
from etude.data.tokenizer import Tokenizer
from etude.errors import InputError
from etude.inference.continuation import Continuation
from etude.inference.sampling import Sampling
from etude.model.cache import KeyValueCache
from etude.model.layout import Layout
from etude.model.networks import CausalLM, TokenPredictor
from etude.randomness import Stream

_BATCH_SIZE = 32


def generate(
    network: TokenPredictor, tokenizer: Tokenizer, prompts: Sequence[Prompt], sampling: Sampling
) -> Iterator[Continuation]:
    """Each prompt's samples, in order. None depends on the prompts beside it."""
    rows = begin(tokenizer, prompts, sampling)
    for first in range(0, len(rows), _BATCH_SIZE):
        batch = rows[first : first + _BATCH_SIZE]
        for _ in _extend(network, batch, sampling):
            pass
        yield from batch


def stream(
    network: TokenPredictor, tokenizer: Tokenizer, prompt: Prompt, sampling: Sampling
) -> Iterator[str]:
    """One continuation, a piece at a time."""
    if sampling.samples > 1:
        raise InputError("Only one sample can be streamed.")
    (row,), shown = begin(tokenizer, [prompt], sampling), ""
    for _ in _extend(network, [row], sampling):
        if (text := row.settled_text).startswith(shown) and text != shown:
            yield text[len(shown) :]
            shown = text
    if rest := row.whole_characters[len(shown) :]:
        yield rest


def begin(tokenizer: Tokenizer, prompts: Sequence[Prompt], sampling: Sampling) -> list[Continuation]:
    random = Stream(secrets.randbits(63) if sampling.seed is None else sampling.seed)
    chat, rows = None, []
    for index, prompt in enumerate(prompts):
        stop_ids: set[int | None] = set(tokenizer.stop_ids)
        if isinstance(prompt, str) and not sampling.chat:
            tokens = tokenizer.encode(prompt) or [tokenizer.start_id]
        else:
            chat = chat or Chat(tokenizer)
            tokens = chat.prompt([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt)
            stop_ids.add(tokenizer.backend.token_to_id(chat.stop_token or ""))
        for sample in range(sampling.samples):
            generator = random.fork(index, sample).generator()
            rows.append(
                Continuation(list(tokens), len(tokens), generator, tokenizer, stop_ids, sampling.stop)
            )
    return rows


@torch.no_grad()
def _extend(network: TokenPredictor, rows: list[Continuation], sampling: Sampling) -> Iterator[None]:
    """Yields after each token."""
    context = network.architecture.context
    for row in rows:
        row.start = max(0, len(row.tokens) - context)
    capacity = min(context, max(len(row.visible) for row in rows) + sampling.max_new_tokens)
    reader = _Cached(network, capacity) if isinstance(network, CausalLM) else _Uncached(network)
    logits = reader.read(rows)
    for left in reversed(range(sampling.max_new_tokens)):
        chosen = sampling.choose(logits, [row.tokens for row in rows], [row.random.random() for row in rows])
        for row, token in zip(rows, chosen, strict=True):
            row.tokens.append(token)
        yield
        going_on = [index for index, row in enumerate(rows) if not row.ended]
        if not going_on or not left:
            return
        logits = reader.advance(rows, going_on)
        rows = [rows[index] for index in going_on]


class _Uncached:
    def __init__(self, network: TokenPredictor) -> None:
        self._network = network

    def read(self, rows: list[Continuation]) -> Tensor:
        return self._network.logits(*_flatten([row.visible for row in rows], self._network.device))

    def advance(self, rows: list[Continuation], going_on: list[int]) -> Tensor:
        for row in rows:
            row.start = max(0, len(row.tokens) - self._network.architecture.context)
        return self.read([rows[index] for index in going_on])


class _Cached:
    def __init__(self, network: CausalLM, capacity: int) -> None:
        self._network, self._device, self._cache = network, network.device, KeyValueCache(capacity)

    def read(self, rows: list[Continuation]) -> Tensor:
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


def _flatten(rows: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, Layout, Tensor]:
    """The tokens, their layout, and the place of each row's last."""
    lengths = [len(row) for row in rows]
    tokens = torch.tensor([token for row in rows for token in row], device=device)
    last = torch.tensor(lengths, device=device).cumsum(0) - 1
    return tokens, Layout.of(lengths, causal=True).to(device), last
