"""Classifying with a language model that was never trained to: which label's word fits the pattern best?"""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from etude.data.rows import Row
from etude.errors import InputError
from etude.evaluation.likelihood import log_likelihoods, requests_for
from etude.inference.batches import by_length
from etude.inference.fill import ANY_MODELS_MASK
from etude.inference.model import Model
from etude.model.layout import Layout
from etude.observer import Observer

_FIELD = re.compile(r"\{([^{}]+)\}")


class Pattern:
    """Its fields are looked up as columns, never evaluated. The word goes at `[MASK]`, or else last."""

    def __init__(self, text: str) -> None:
        before, *after = text.split(ANY_MODELS_MASK)
        if len(after) > 1 or not _FIELD.search(text):
            raise InputError(
                f"--pattern needs a column in braces and at most one {ANY_MODELS_MASK}: {text!r}."
            )
        self.columns = _FIELD.findall(text)
        self._halves = (before, after[0]) if after else (before if before[-1].isspace() else before + " ", "")

    def around(self, row: Row) -> tuple[str, str]:
        before, after = (_FIELD.sub(lambda field: row.text(field[1], "--pattern"), h) for h in self._halves)
        return before, after


def word_scores(
    model: Model,
    pattern: Pattern,
    rows: Sequence[Row],
    words: Sequence[str],
    shots: Sequence[tuple[Row, str]],
    observer: Observer,
) -> Tensor:
    """[rows, words] of log-likelihoods."""
    examples = "".join(word.join(pattern.around(row)) + "\n\n" for row, word in shots)
    halves = [(examples + before, after) for before, after in map(pattern.around, rows)]
    if model.network.kind != "causal":
        return _masked_scores(model, halves, words, rows, observer)
    groups = [requests_for(model.tokenizer, before, [w + after for w in words]) for before, after in halves]
    scores = log_likelihoods(model.language_model, groups, observer)
    return torch.tensor([[score.log_likelihood for score in row] for row in scores], dtype=torch.float64)


@torch.inference_mode()
def _masked_scores(
    model: Model,
    halves: Sequence[tuple[str, str]],
    words: Sequence[str],
    rows: Sequence[Row],
    observer: Observer,
) -> Tensor:
    """A word gets a mask for each of its tokens, and the mean of their log-probabilities."""
    network, tokenizer = model.masked_model, model.tokenizer
    (opening, closing), mask, device = tokenizer.frame, tokenizer.required_id("mask"), network.device
    sequences, asked = [], []
    for index, (before, after) in enumerate(halves):
        space = " " * before.endswith(" ")
        texts = [before.removesuffix(" "), after, *(space + word for word in words)]
        head, tail, *pieces = tokenizer.encode_pieces(texts, [True] + [False] * (len(texts) - 1))
        for size in sorted(set(map(len, pieces))):
            sequences.append([*opening, *head, *[mask] * size, *tail, *closing])
            asked.append((index, size, {word: ids for word, ids in enumerate(pieces) if len(ids) == size}))
            if len(sequences[-1]) > network.architecture.context:
                raise rows[index].error(
                    f"with its pattern it is over the model's {network.architecture.context} tokens"
                )
    scores = torch.empty(len(halves), len(words), dtype=torch.float64)
    for batch in by_length(list(map(len, sequences)), device, observer):
        tokens = torch.tensor([token for at in batch for token in sequences[at]], device=device)
        layout = Layout.of([len(sequences[at]) for at in batch], causal=False).to(device)
        chances = (
            network.logits(tokens, layout, (tokens == mask).nonzero().squeeze(1)).log_softmax(dim=1).cpu()
        )
        for at, own in zip(batch, chances.split([asked[at][1] for at in batch]), strict=True):
            index, size, pieces_of = asked[at]
            for word, ids in pieces_of.items():
                scores[index, word] = own[range(size), ids].mean()
    return scores
