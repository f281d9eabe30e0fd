"""Continuing prompts, in batches, with a key-value cache."""

import math
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from etude.data.tokenizer import Tokenizer
from etude.errors import InputError
from etude.model.cache import KeyValueCache
from etude.model.layout import Layout
from etude.model.networks import CausalLM, TokenPredictor
from etude.randomness import Stream

_BATCH_SIZE = 32


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int = 100
    temperature: float = 0.8
    seed: int | None = None  # None for another sample each time

    def __post_init__(self) -> None:
        if self.max_new_tokens < 1:
            raise InputError(f"max-new-tokens is {self.max_new_tokens}, but should be at least 1.")
        if not 0 <= self.temperature < math.inf:
            raise InputError(f"temperature is {self.temperature}, but should be 0 (greedy) or more.")


@dataclass
class _Row:
    tokens: list[int]
    prompt_length: int
    random: np.random.Generator
    start: int  # the first token that the model still sees

    @property
    def visible(self) -> list[int]:
        return self.tokens[self.start :]


def generate(
    network: TokenPredictor, tokenizer: Tokenizer, prompts: Sequence[str], sampling: Sampling
) -> Iterator[str]:
    """Each prompt's continuation, in order. None depends on the prompts beside it."""
    stream = Stream(secrets.randbits(63) if sampling.seed is None else sampling.seed)
    context = network.architecture.context
    for first in range(0, len(prompts), _BATCH_SIZE):
        rows = []
        for index, prompt in enumerate(prompts[first : first + _BATCH_SIZE], start=first):
            tokens = tokenizer.encode(prompt) or [tokenizer.start_id]
            rows.append(
                _Row(tokens, len(tokens), stream.fork(index).generator(), max(0, len(tokens) - context))
            )
        if isinstance(network, CausalLM):
            _extend(network, rows, sampling, tokenizer.special_id("eos"))
        else:
            _extend_without_cache(network, rows, sampling, tokenizer.special_id("eos"))
        for row in rows:
            # Decoded alone, the first new token could lose the space before it.
            head, whole = tokenizer.decode(row.tokens[: row.prompt_length]), tokenizer.decode(row.tokens)
            yield (
                whole[len(head) :]
                if whole.startswith(head)
                else tokenizer.decode(row.tokens[row.prompt_length :])
            )


@torch.inference_mode()
def _extend(network: CausalLM, rows: list[_Row], sampling: Sampling, end_id: int | None) -> None:
    context = network.architecture.context
    capacity = min(context, max(len(row.visible) for row in rows) + sampling.max_new_tokens)
    cache = KeyValueCache(capacity)
    hidden = _read(network, rows, cache)  # [rows, hidden]
    for left in reversed(range(sampling.max_new_tokens)):
        chosen = _choose(network.head(hidden), rows, sampling.temperature)
        for row, token in zip(rows, chosen, strict=True):
            row.tokens.append(token)
        going_on = [index for index, token in enumerate(chosen) if token != end_id]
        if not going_on or not left:
            return
        if len(going_on) < len(rows):
            rows = [rows[index] for index in going_on]
            cache.keep_rows(going_on)
        hidden = _advance(network, rows, cache)


@torch.inference_mode()
def _extend_without_cache(
    network: TokenPredictor, rows: list[_Row], sampling: Sampling, end_id: int | None
) -> None:
    for _ in range(sampling.max_new_tokens):
        tokens, layout, last = _flatten(rows, network.device)
        for row, token in zip(
            rows, _choose(network.logits(tokens, layout, last), rows, sampling.temperature), strict=True
        ):
            row.tokens.append(token)
            row.start = max(0, len(row.tokens) - network.architecture.context)
        if not (rows := [row for row in rows if row.tokens[-1] != end_id]):
            return


def _flatten(rows: list[_Row], device: torch.device) -> tuple[Tensor, Layout, Tensor]:
    """The visible tokens, their layout, and the place of each row's last."""
    lengths = [len(row.visible) for row in rows]
    tokens = torch.tensor([token for row in rows for token in row.visible], device=device)
    return (
        tokens,
        Layout.of(lengths, causal=True).to(device),
        torch.tensor(lengths, device=device).cumsum(0) - 1,
    )


def _read(network: CausalLM, rows: list[_Row], cache: KeyValueCache) -> Tensor:
    """Fill an empty cache, and return the state of each row's last token."""
    tokens, layout, last = _flatten(rows, network.device)
    return network.transformer(tokens, layout, cache)[last]


def _advance(network: CausalLM, rows: list[_Row], cache: KeyValueCache) -> Tensor:
    """Feed each row's newest token. A row past the model's context starts again from its later half."""
    context = network.architecture.context
    lengths = [len(row.tokens) - row.start for row in rows]
    tokens = torch.tensor([row.tokens[-1] for row in rows], device=network.device)
    positions = torch.tensor([min(length, context) - 1 for length in lengths], device=network.device)
    hidden = network.transformer(tokens, Layout(len(rows), 1, positions, causal=True), cache)
    if full := [index for index, length in enumerate(lengths) if length > context]:
        for index in full:
            rows[index].start = len(rows[index].tokens) - max(1, context // 2)
        fresh = KeyValueCache(cache.capacity)
        hidden[full] = _read(network, [rows[index] for index in full], fresh)
        cache.replace_rows(full, fresh)
    return hidden


def _choose(logits: Tensor, rows: list[_Row], temperature: float) -> list[int]:
    if temperature == 0:
        return logits.argmax(dim=1).tolist()
    logits = logits.cpu().double()
    cumulative = ((logits - logits.amax(dim=1, keepdim=True)) / temperature).exp().cumsum(dim=1)
    draws = torch.tensor([[row.random.random()] for row in rows], dtype=torch.float64) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, draws).squeeze(1).tolist()
