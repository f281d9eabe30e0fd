"""Filling the masks in a text."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from etude.data.encoding import leading_text
from etude.data.patterns import BLANK
from etude.data.tokenizer import Tokenizer
from etude.errors import DataError
from etude.inference.filling import Filling, has_blanks
from etude.inference.generate import begin, generate
from etude.inference.sampling import Sampling
from etude.model.layout import Layout
from etude.model.networks import TokenPredictor

_BATCH_SIZE = 32
_CANDIDATES = 5


def fill_masks(
    network: TokenPredictor, tokenizer: Tokenizer, texts: Sequence[str], places: Sequence[str]
) -> Iterator[dict[str, Any]]:
    """For each text, its `prediction` and the likeliest tokens for each mask. `places` name the texts."""
    mask_id, mask = tokenizer.required_id("mask"), tokenizer.special_token("mask") or ""
    texts = [text.replace(BLANK, mask) for text in texts]
    context, rows = network.architecture.context, []
    for text, place in zip(texts, places, strict=True):
        # A spelled-out mask counts as several tokens in the cut, so that leaves room for a text of masks.
        start = leading_text(tokenizer, text, context * len(mask))
        rows.append(tokenizer.encode(start))
        if len(rows[-1]) > context or start != text:
            count = f"{len(rows[-1])} tokens" if start == text else f"{len(text):,} characters"
            raise DataError(
                f"{place}: {count}, but the model reads at most {context} tokens. Shorten the text."
            )
    for first in range(0, len(rows), _BATCH_SIZE):
        batch = rows[first : first + _BATCH_SIZE]
        tokens = torch.tensor([token for row in batch for token in row], device=network.device)
        layout = Layout.of([len(row) for row in batch], causal=False).to(network.device)
        with torch.inference_mode():
            logits = network.logits(tokens, layout, (tokens == mask_id).nonzero().squeeze(1))
        best = logits.softmax(dim=1)[:, : tokenizer.vocab_size].topk(_CANDIDATES)
        answers = zip(best.indices.tolist(), best.values.tolist(), strict=True)
        for text in texts[first : first + _BATCH_SIZE]:
            filled, *rests = text.split(mask)
            masks = []
            for rest, (ids, probabilities) in zip(rests, answers, strict=False):
                words = [tokenizer.piece(id_) for id_ in ids]
                masks.append(
                    [{"token": w, "probability": p} for w, p in zip(words, probabilities, strict=True)]
                )
                filled += words[0] + rest
            yield {"prediction": filled, "masks": masks}


def fill_blanks(
    network: TokenPredictor, tokenizer: Tokenizer, texts: Sequence[str], places: Sequence[str]
) -> Iterator[dict[str, Any]]:
    """The same from an infilling model, whose `fills` are of any length. Each token is its likeliest."""
    greedy = Sampling(temperature=0)
    for text, place in zip(texts, places, strict=True):
        try:
            begin(network, tokenizer, [text], greedy)
        except DataError as error:
            raise DataError(f"{place}: {error}") from None
    rows = generate(network, tokenizer, [text for text in texts if has_blanks(text)], greedy)
    for text in texts:
        row = next(rows) if has_blanks(text) else None
        yield (
            {"prediction": row.text, "fills": row.fills}
            if isinstance(row, Filling)
            else {"prediction": text, "fills": []}
        )
