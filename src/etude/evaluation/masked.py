"""How well a masked model restores a text, with the same masks each time."""

import numpy as np
import torch

from etude.data.masking import Masker
from etude.data.packing import by_document
from etude.data.pairs import single_row
from etude.data.view import TokenView
from etude.errors import DataError, InputError
from etude.evaluation.perplexity import perplexity_of
from etude.inference.model import Model
from etude.model.layout import Layout
from etude.observer import Observer
from etude.randomness import Stream

_PROBABILITY = 0.15
_BATCH_TOKENS = 4096


@torch.inference_mode()
def masked_loss(model: Model, text: TokenView, observer: Observer, context: int | None) -> dict[str, float]:
    network, longest = model.masked_model, model.network.architecture.context
    context = min(longest, 512) if context is None else context
    if not 3 <= context <= longest:
        raise InputError(f"Expected 3 <= context ({context}) <= the model's {longest}.")
    passages, masker = by_document(text, context - 2), Masker(model.tokenizer, _PROBABILITY, "token")
    nats, right, tokens, size = 0.0, 0, 0, max(1, _BATCH_TOKENS // context)
    for first in range(0, len(passages), size):
        rows = [single_row(passage, model.tokenizer).tokens for passage in passages[first : first + size]]
        masked = [
            masker(row, Stream(0).fork(index).generator()) for index, row in enumerate(rows, start=first)
        ]
        lengths = [len(row) for row in rows]
        chosen = np.concatenate(
            [at + part.chosen for at, part in zip(np.cumsum([0, *lengths]), masked, strict=False)]
        )
        inputs, targets, scored = (
            torch.as_tensor(array, device=network.device)
            for array in (
                np.concatenate([part.inputs for part in masked]),
                np.concatenate(rows)[chosen],
                chosen,
            )
        )
        loss = network.loss(inputs, Layout.of(lengths, causal=False).to(network.device), targets, scored)
        assert loss.best is not None  # nothing is being trained
        nats, right, tokens = (
            nats + float(loss.total),
            right + int(targets.eq(loss.best).sum()),
            tokens + len(chosen),
        )
        observer.working("Scoring", first + len(rows), len(passages))
    if not tokens:
        raise DataError("There is no text to score.")
    loss_each = nats / tokens
    return {
        "loss": loss_each,
        "perplexity": perplexity_of(loss_each),
        "accuracy": right / tokens,
        "tokens": tokens,
    }
