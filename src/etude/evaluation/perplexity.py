"""How well a language model predicts a text: every token is scored once, each document on its own."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from etude.data.infilling import TokenRow
from etude.data.store import Ids
from etude.data.tokenizer import Tokenizer
from etude.data.view import TokenView
from etude.errors import ConfigError, DataError
from etude.evaluation.findings import Findings
from etude.evaluation.passes import NotedRow, scored_pieces
from etude.evaluation.unknown_tokens import unknown_in_text
from etude.evaluation.wikitext import detokenized, original_length
from etude.inference.model import Model
from etude.observer import Observer

_WIKITEXT_STRIDE = 32


class _Document(NamedTuple):
    before: int  # the token that its first is predicted from
    tokens: Ids


class _Window(NamedTuple):
    document: int
    inputs: Ids
    targets: Ids  # of its last positions; the earlier ones are context


def bits_per_byte(nats: float, size: float) -> float:
    return nats / math.log(2) / size if size else math.nan


def perplexity_of(loss: float) -> float:
    return math.exp(loss) if loss < 700 or math.isnan(loss) else math.inf


def perplexity(
    model: Model, text: TokenView, observer: Observer, context: int | None, stride: int | None
) -> Findings:
    """Windows of `context` tokens advance by `stride`."""
    documents = [
        _Document(model.tokenizer.start_id, ids) for ids in documents_in(text, model.tokenizer.end_id)
    ]
    return _score(model, documents, observer, context, stride)


def wikitext_perplexity(
    model: Model, text: str, observer: Observer, context: int | None, stride: int | None
) -> Findings:
    """The whole text is one document, whose first token is not scored. Words are the data set's tokens."""
    ids = np.array(model.tokenizer.encode_pieces([detokenized(text)], [True])[0] or [0])
    stride = stride or min(_WIKITEXT_STRIDE, context or model.longest)
    return _score(model, [_Document(ids[0], ids[1:])], observer, context, stride, original_length(text) - 1)


@torch.no_grad()
def _score(
    model: Model,
    documents: list[_Document],
    observer: Observer,
    context: int | None,
    stride: int | None,
    words: int | None = None,
) -> Findings:
    network, marks = model.language_model, model.marks
    context, stride = _window_sizes(model, context, stride)
    counts = np.array([len(document.tokens) for document in documents], dtype=np.int64)
    if not (tokens := int(counts.sum())):
        raise DataError("There is no text to score.")
    # What windows would have in common, a model with memory remembers instead of reading it again.
    memory = network.architecture.memory and network.architecture.memory + context - stride

    def pieces(index: int) -> Iterator[NotedRow[_Window]]:
        for window in _windows(index, documents[index], None if memory else context, stride):
            row = TokenRow(window.inputs, window.targets)
            if marks:
                row = marks.continuing([*window.inputs, window.targets[-1]], len(window.targets))
            yield NotedRow(window, row, len(window.inputs))

    nats, done, size, words_seen = np.zeros(len(documents)), 0, 0, 0
    for window, losses, _ in scored_pieces(network, map(pieces, range(len(documents))), memory):
        nats[window.document] += losses.sum(dtype=np.float64)
        done, size = done + len(losses), size + int(model.tokenizer.token_bytes[window.targets].sum())
        words_seen += _words_begun(model.tokenizer, window)
        observer.working("Scoring", done, tokens)
    total, words = float(nats.sum()), words_seen if words is None else words
    figures = _per_token(nats, counts) | {
        "word_perplexity": perplexity_of(total / words) if words else math.nan,
        "byte_perplexity": 2 ** bits_per_byte(total, size),
        "bits_per_byte": bits_per_byte(total, size),
    }
    figures |= {"tokens": tokens, "words": words, "bytes": size, "context": context, "stride": stride}
    figures |= {"memory": memory} if memory else {}
    figures |= unknown_in_text(model, (document.tokens for document in documents), observer)
    predictions = [
        {"document": index + 1, "tokens": count, "log_likelihood": -own}
        for index, (count, own) in enumerate(zip(counts.tolist(), nats.tolist(), strict=True))
    ]
    return Findings(figures, predictions=predictions)


def _window_sizes(model: Model, context: int | None, stride: int | None) -> tuple[int, int]:
    longest = model.longest
    if model.network.architecture.memory:
        if context not in (None, longest):
            raise ConfigError(
                f"--context: a model with memory sees its own {longest}. --stride shortens segments."
            )
        context = longest
    context = min(longest, 2048) if context is None else context
    stride = context if stride is None else stride
    if not 1 <= stride <= context <= longest:
        raise ConfigError(f"Expected 1 <= stride ({stride}) <= context ({context}) <= the model's {longest}.")
    return context, stride


def _per_token(nats: NDArray[np.float64], counts: NDArray[np.int64]) -> dict[str, float]:
    """From each document's sums. Errors are over documents, since the tokens of one are not independent."""
    loss = float(nats.sum()) / (tokens := int(counts.sum()))
    figures = {"loss": loss, "perplexity": perplexity_of(loss)}
    if len(nats) > 1:
        error = math.sqrt(np.sum((nats - loss * counts) ** 2) * len(nats) / (len(nats) - 1)) / tokens
        figures |= {"loss_stderr": error, "perplexity_stderr": figures["perplexity"] * error}
    return figures


def _words_begun(tokenizer: Tokenizer, window: _Window) -> int:
    """Runs of anything but white space. The token before the targets may have begun the first."""
    before = [int(window.inputs[-len(window.targets)])]
    with_them, without = (
        len(tokenizer.decode(ids).split()) for ids in (before + window.targets.tolist(), before)
    )
    return with_them - without


def _windows(index: int, document: _Document, context: int | None, stride: int) -> Iterator[_Window]:
    """Without a `context`, they are segments that do not overlap."""
    (before, tokens), scored = document, 0
    while scored < len(tokens):
        stop = min(len(tokens), scored + (stride if scored else context or stride))
        start = max(0, stop - context) if context else scored
        inputs = np.concatenate([[tokens[start - 1] if start else before], tokens[start : stop - 1]])
        yield _Window(index, inputs.astype(np.int64), tokens[scored:stop].astype(np.int64))
        scored = stop


def documents_in(text: TokenView, end_id: int) -> Iterator[Ids]:
    """Without the end token, which is the store's and not the text's."""
    for store, first, last in text.stretches:
        for start, stop in pairwise([first, *store.starts_between(first + 1, last), last]):
            if stop > start:
                yield store.tokens[start : stop - (store.tokens[stop - 1] == end_id)]
