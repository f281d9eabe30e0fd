"""Filling each `[MASK]` of a text, which is what `predict` does with a masked or an infilling model."""

from collections.abc import Sequence

import numpy as np
import torch

from etude.data.io.columns import find_text_columns
from etude.data.io.rows import Row
from etude.data.text.encode import trim_text
from etude.data.text.tokenizer import Tokenizer
from etude.errors import DataError
from etude.inference.generate import Sampling, generate, start_sequences
from etude.inference.sequences import Filling, has_blanks
from etude.model.layout import Layout, to_device
from etude.model.networks import TokenPredictor
from etude.tasks.base import NO_TEXT, Answer, Pipeline, TableSample, check_header, in_row_order, warn_of_count
from etude.tasks.cloze import BLANK
from etude.tasks.replicas import count_replicas, map_batches
from etude.utils.logging import report_progress, silenced

_BATCH_SIZE = 32  # of texts whose masks are filled
_TOP_K = 5  # the tokens that are listed for each mask


def fill_masks(
    network: TokenPredictor, tokenizer: Tokenizer, texts: Sequence[str], places: Sequence[str]
) -> list[Answer]:
    """Return each text's `prediction` and the likeliest tokens for each mask. `places` name the texts."""
    mask_id, mask = tokenizer.required_id("mask"), tokenizer.special_token("mask") or ""
    texts = [text.replace(BLANK, mask) for text in texts]
    context, rows = network.architecture.context, []
    for text, place in zip(texts, places, strict=True):
        # A spelled-out mask counts as several tokens in the cut, so that leaves room for a text of masks.
        start = trim_text(tokenizer, text, context * len(mask))
        rows.append(tokenizer.encode(start))
        if len(rows[-1]) > context or start != text:
            count = f"{len(rows[-1])} tokens" if start == text else f"{len(text):,} characters"
            raise DataError(
                f"{place}: {count}, but the model reads at most {context} tokens. Shorten the text."
            )

    def run(batch: list[int]) -> list[Answer]:
        flat = np.array([token for index in batch for token in rows[index]], np.int64)
        tokens, masked = (to_device(each, network.device) for each in (flat, np.flatnonzero(flat == mask_id)))
        layout = Layout.of([len(rows[index]) for index in batch], causal=False).to(network.device)
        with torch.inference_mode():
            logits = network.logits(tokens, layout, masked)
        best = logits.softmax(dim=1)[:, : tokenizer.vocab_size].topk(_TOP_K)
        likeliest, answers = zip(best.indices.tolist(), best.values.tolist(), strict=True), []
        for index in batch:
            filled, *rests = texts[index].split(mask)
            masks = []
            for rest, (ids, probs) in zip(rests, likeliest, strict=False):
                words = [tokenizer.piece(id_) for id_ in ids]
                masks.append([{"token": w, "probability": p} for w, p in zip(words, probs, strict=True)])
                filled += words[0] + rest
            answers.append({"prediction": filled, "masks": masks})
        report_progress("Predicting", batch[-1] + 1, len(rows))
        return answers

    indices, size = range(len(rows)), _BATCH_SIZE * count_replicas()
    return in_row_order(map_batches(run, (indices[first : first + size] for first in indices[::size])))


def fill_blanks(
    network: TokenPredictor, tokenizer: Tokenizer, texts: Sequence[str], places: Sequence[str]
) -> list[Answer]:
    """Return each text's `prediction` and its `fills`, of any length, from an infilling model, greedily."""
    greedy = Sampling(temperature=0)
    for text, place in zip(texts, places, strict=True):
        try:
            with silenced():
                start_sequences(network, tokenizer, [text], greedy)
        except DataError as error:
            raise DataError(f"{place}: {error}") from None

    def run(batch: list[int]) -> list[Answer]:
        prompts, answers = [texts[index] for index in batch if has_blanks(texts[index])], []
        rows = generate(network, tokenizer, prompts, greedy)
        for index in batch:
            with silenced():
                row = next(rows) if has_blanks(texts[index]) else None
            prediction, fills = (row.text, row.fills) if isinstance(row, Filling) else (texts[index], [])
            answers.append({"prediction": prediction, "fills": fills})
            report_progress("Predicting", index + 1, len(texts))
        return answers

    return in_row_order(map_batches(run, [range(len(texts))]))  # generation makes its own batches


def build_fill_pipeline(
    network: TokenPredictor, tokenizer: Tokenizer, sample: TableSample
) -> Pipeline[Answer]:
    """Return the pipeline in which a masked or an infilling model fills each `[MASK]` of a text."""
    text = sample.text
    column = find_text_columns(sample.rows, text)[0]
    check_header(sample.rows, [column], (), text)
    fill, field = (fill_blanks, "fills") if network.fills_blanks else (fill_masks, "masks")

    def run(rows: Sequence[Row]) -> list[Answer]:
        texts = [row.text(column, text.key) for row in rows]
        answers = fill(network, tokenizer, texts, [row.place for row in rows])
        unmasked = sum(not answer[field] for answer in answers)
        warn_of_count("{count:,} row(s) have no [MASK], and are returned as they are", unmasked, len(rows))
        return answers

    return Pipeline([column], run, dict.fromkeys(["prediction", field]), NO_TEXT)
