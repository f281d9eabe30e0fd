"""How well a language model predicts a text: every token is scored once, each document on its own."""

import math
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from etude.data.store import Ids
from etude.data.view import TokenView
from etude.errors import DataError, InputError
from etude.inference.model import Model
from etude.model.layout import Layout
from etude.observer import Observer

BATCH_TOKENS = 4096


class _Window(NamedTuple):
    inputs: Ids
    targets: Ids  # of its last positions; the earlier ones are context


def bits_per_byte(nats: float, size: float) -> float:
    return nats / math.log(2) / size if size else math.nan


def perplexity_of(loss: float) -> float:
    return math.exp(loss) if loss < 700 or math.isnan(loss) else math.inf


@torch.inference_mode()
def perplexity(
    model: Model,
    text: TokenView,
    observer: Observer,
    *,
    context: int | None = None,
    stride: int | None = None,
) -> dict[str, float]:
    """Windows of `context` tokens advance by `stride`."""
    network = model.language_model
    longest = network.architecture.context
    context = min(longest, 2048) if context is None else context
    stride = context if stride is None else stride
    if not 1 <= stride <= context <= longest:
        raise InputError(f"Expected 1 <= stride ({stride}) <= context ({context}) <= the model's {longest}.")
    nats, tokens, size = 0.0, 0, 0
    for batch in _batches(_windows(model, text, context, stride)):
        inputs, targets = (np.concatenate(part) for part in zip(*batch, strict=True))
        scored = np.concatenate([np.arange(len(x)) >= len(x) - len(y) for x, y in batch])
        layout = Layout.of([len(window.inputs) for window in batch], causal=True).to(network.device)
        arrays = [
            torch.as_tensor(array, device=network.device)
            for array in (inputs, targets, np.flatnonzero(scored))
        ]
        nats += float(network.loss(arrays[0], layout, arrays[1], arrays[2]).total)
        tokens += len(targets)
        size += int(model.tokenizer.token_bytes[targets].sum())
        observer.working("Scoring", tokens, len(text))
    if not tokens:
        raise DataError("There is no text to score.")
    return {
        "loss": nats / tokens,
        "perplexity": perplexity_of(nats / tokens),
        "bits_per_byte": bits_per_byte(nats, size),
        "tokens": tokens,
        "bytes": size,
        "context": context,
        "stride": stride,
    }


def _windows(model: Model, text: TokenView, context: int, stride: int) -> Iterator[_Window]:
    for document in _documents(text):
        if document[-1] == model.tokenizer.end_id:  # the store's, not the text's
            document = document[:-1]
        scored = 0
        while scored < len(document):
            stop = min(len(document), scored + (stride if scored else context))
            start = max(0, stop - context)
            before = document[start - 1] if start else model.tokenizer.start_id
            inputs = np.concatenate([[before], document[start : stop - 1]]).astype(np.int64)
            yield _Window(inputs, document[scored:stop].astype(np.int64))
            scored = stop


def _documents(text: TokenView) -> Iterator[Ids]:
    for store, first, last in text.stretches:
        for start, stop in pairwise([first, *store.starts_between(first + 1, last), last]):
            if stop > start:
                yield store.tokens[start:stop]


def _batches(windows: Iterable[_Window]) -> Iterator[list[_Window]]:
    batch: list[_Window] = []
    width = 0
    for window in windows:
        width = max(width, len(window.inputs))
        if batch and (len(batch) + 1) * width > BATCH_TOKENS:
            yield batch
            batch, width = [], len(window.inputs)
        batch.append(window)
    if batch:
        yield batch
