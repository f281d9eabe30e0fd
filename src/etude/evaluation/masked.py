"""How well a masked or an infilling model restores a text, with the same masks each time."""

from collections.abc import Iterator

import numpy as np
import torch

from etude.data.blanks import Blanker
from etude.data.masking import Masker
from etude.data.packing import by_document
from etude.data.pairs import single_row
from etude.data.store import Ids
from etude.data.view import TokenView
from etude.errors import ConfigError, DataError
from etude.evaluation.passes import NotedRow, scored_pieces
from etude.evaluation.perplexity import documents_in, perplexity_of
from etude.evaluation.unknown_tokens import unknown_in_text
from etude.inference.model import Model
from etude.model.inputs import ScoredInputs
from etude.observer import Observer
from etude.randomness import Stream

_PROBABILITY = 0.15
_BATCH_TOKENS = 4096

Sums = Iterator[tuple[float, int, int]]  # nats, targets that were the likeliest, and targets


@torch.no_grad()
def masked_loss(model: Model, text: TokenView, observer: Observer, context: int | None) -> dict[str, float]:
    longest = model.network.architecture.context
    context = min(longest, 512) if context is None else context
    if not 3 <= context <= longest:
        raise ConfigError(f"Expected 3 <= context ({context}) <= the model's {longest}.")
    parts = list((_short_blanks if model.marks else _masks)(model, text, context, observer))
    nats, right, tokens = (sum(part[index] for part in parts) for index in range(3))
    if not tokens:
        raise DataError("There is no text to score.")
    loss = nats / tokens
    metrics = {"loss": loss, "perplexity": perplexity_of(loss), "accuracy": right / tokens, "tokens": tokens}
    return metrics | unknown_in_text(model, documents_in(text, model.tokenizer.end_id), observer)


def _masks(model: Model, text: TokenView, context: int, observer: Observer) -> Sums:
    network, size = model.masked_model, max(1, _BATCH_TOKENS // context)
    passages, masker = by_document(text, context - 2), Masker(model.tokenizer, _PROBABILITY, "token")
    for first in range(0, len(passages), size):
        rows = [single_row(passage, model.tokenizer).tokens for passage in passages[first : first + size]]
        masked = [masker(row, Stream(0).fork(at).generator()) for at, row in enumerate(rows, start=first)]
        inputs = ScoredInputs.masked(rows, masked).to(network.device)
        loss = network.loss(inputs.tokens, inputs.layout, inputs.targets, inputs.scored)
        assert loss.best is not None  # nothing is being trained
        yield float(loss.total), int(inputs.targets.eq(loss.best).sum()), len(inputs.targets)
        observer.working("Scoring", first + len(rows), len(passages))


def _short_blanks(model: Model, text: TokenView, context: int, observer: Observer) -> Sums:
    """The mark that ends each span is a target too."""
    blanker, done = Blanker(model.tokenizer), 0

    def pieces(index: int, document: Ids) -> Iterator[NotedRow[int]]:
        for start in range(0, len(document), context - 2):
            own = document[start : start + context - 2].astype(np.int64)
            yield NotedRow(
                len(own), blanker(own, "short", Stream(0).fork(index, start).generator()), len(own)
            )

    documents = (pieces(*each) for each in enumerate(documents_in(text, model.tokenizer.end_id)))
    for size, losses, hits in scored_pieces(
        model.language_model, documents, model.network.architecture.memory
    ):
        yield float(losses.sum()), int(hits.sum()), len(losses)
        observer.working("Scoring", done := done + size, len(text))
