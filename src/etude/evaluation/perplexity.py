"""How well a language model predicts a text: every token is scored once, each document on its own.

Undoing WikiText's tokenization, as GPT-2's and Megatron-LM's published figures do.

LAMBADA (Paperno et al., 2016): predict the last word of a passage.

How well a masked or an infilling model restores a text, with the same masks each time.
"""

import math
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from etude.config.settings import build_config
from etude.data.collate import ScoredInputs
from etude.data.io.columns import find_text_columns
from etude.data.io.tables import read_table_or_lines
from etude.data.io.text_files import open_text
from etude.data.text.corpus import TextDatasetBuilder
from etude.data.text.masking import Masker, SpanMasker, TokenRow
from etude.data.text.packing import build_single_row, cut_by_document
from etude.data.text.token_store import Ids, TokenView
from etude.data.text.tokenizer import Tokenizer
from etude.errors import ConfigError, DataError
from etude.evaluation.likelihood import (
    KeyedRow,
    count_cut_rows,
    encode_requests,
    log_likelihoods,
    score_token_rows,
)
from etude.evaluation.registry import EvalOptions
from etude.evaluation.result import EvalResult, mean_with_stderr
from etude.evaluation.rows import EvalRows, count_unknown_tokens, find_eval_files
from etude.inference.model import Model
from etude.utils.logging import report_progress
from etude.utils.rng import Stream

_STEPS = (
    (r"s '", "s'"),
    (r" @([-,.])@ ", r"\1"),
    *((re.escape(f" {mark} "), f"{mark} ") for mark in ":;.!?,"),
    (r"\(\s*([^)]*?)\s*\)", r"(\1)"),
    (r"\[\s*([^\]]*?)\s*\]", r"[\1]"),
    (r"\{\s*([^}]*?)\s*\}", r"{\1}"),
    (r'"\s*([^"]*?)\s*"', r'"\1"'),
    (r"'\s*([^']*?)\s*'", r"'\1'"),
    *((" ".join("=" * count), "=" * count) for count in (4, 3, 2)),
    (" ° ", "°"),
    (" \n", "\n"),
    ("\n ", "\n"),
    (" N ", " 1 "),
    (" 's", "'s"),
)
_WIKITEXT_STRIDE = 32
_PROBABILITY = 0.15
_BATCH_TOKENS = 4096
Sums = Iterator[tuple[float, int, int]]  # nats, targets that were the likeliest, and targets


def detokenize_wikitext(text: str) -> str:
    for pattern, replacement in _STEPS:
        text = re.sub(pattern, replacement, text)
    return text


def original_length(text: str) -> int:
    """In the data set's own tokens, of which a line end is one."""
    return len(text.strip().split(" "))


class _Document(NamedTuple):
    before: int  # the token that its first is predicted from
    tokens: Ids


class _Window(NamedTuple):
    document: int
    inputs: Ids
    targets: Ids  # of its last positions; the earlier ones are context


def bits_per_byte(nats: float, size: float) -> float:
    return nats / math.log(2) / size if size else math.nan


def to_perplexity(loss: float) -> float:
    return math.exp(loss) if loss < 700 or math.isnan(loss) else math.inf


def score_perplexity(model: Model, text: TokenView, context: int | None, stride: int | None) -> EvalResult:
    """Windows of `context` tokens advance by `stride`."""
    documents = [
        _Document(model.tokenizer.start_id, ids) for ids in iter_documents(text, model.tokenizer.end_id)
    ]
    return _score(model, documents, context, stride)


def wikitext_perplexity(model: Model, text: str, context: int | None, stride: int | None) -> EvalResult:
    """The whole text is one document, whose first token is not scored. Words are the data set's tokens."""
    ids = np.array(model.tokenizer.encode_pieces([detokenize_wikitext(text)], [True])[0] or [0])
    stride = stride or min(_WIKITEXT_STRIDE, context or model.max_tokens)
    return _score(model, [_Document(ids[0], ids[1:])], context, stride, original_length(text) - 1)


@torch.no_grad()
def _score(
    model: Model,
    documents: list[_Document],
    context: int | None,
    stride: int | None,
    words: int | None = None,
) -> EvalResult:
    network, marks = model.language_model, model.marks
    context, stride = _window_sizes(model, context, stride)
    counts = np.array([len(document.tokens) for document in documents], dtype=np.int64)
    if not (tokens := int(counts.sum())):
        raise DataError("There is no text to score.")
    # What windows would have in common, a model with memory remembers instead of reading it again.
    memory = network.architecture.memory and network.architecture.memory + context - stride

    def pieces(index: int) -> Iterator[KeyedRow[_Window]]:
        for window in _windows(index, documents[index], None if memory else context, stride):
            row = TokenRow(window.inputs, window.targets)
            if marks:
                row = marks.build_continuation([*window.inputs, window.targets[-1]], len(window.targets))
            yield KeyedRow(window, row, len(window.inputs))

    nats, done, size, words_seen = np.zeros(len(documents)), 0, 0, 0
    for window, losses, _ in score_token_rows(network, map(pieces, range(len(documents))), memory):
        nats[window.document] += losses.sum(dtype=np.float64)
        done, size = done + len(losses), size + int(model.tokenizer.token_bytes[window.targets].sum())
        words_seen += _words_begun(model.tokenizer, window)
        report_progress("Scoring", done, tokens)
    total, words = float(nats.sum()), words_seen if words is None else words
    figures = _per_token(nats, counts) | {
        "word_perplexity": to_perplexity(total / words) if words else math.nan,
        "byte_perplexity": 2 ** bits_per_byte(total, size),
        "bits_per_byte": bits_per_byte(total, size),
    }
    figures |= {"tokens": tokens, "words": words, "bytes": size, "context": context, "stride": stride}
    figures |= {"memory": memory} if memory else {}
    figures |= count_unknown_tokens(model, (document.tokens for document in documents))
    predictions = [
        {"document": index + 1, "tokens": count, "log_likelihood": -own}
        for index, (count, own) in enumerate(zip(counts.tolist(), nats.tolist(), strict=True))
    ]
    return EvalResult(figures, predictions=predictions)


def _window_sizes(model: Model, context: int | None, stride: int | None) -> tuple[int, int]:
    longest = model.max_tokens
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
    figures = {"loss": loss, "perplexity": to_perplexity(loss)}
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


def iter_documents(text: TokenView, end_id: int) -> Iterator[Ids]:
    """Without the end token, which is the store's and not the text's."""
    for store, first, last in text.slices:
        for start, stop in pairwise([first, *store.starts_between(first + 1, last), last]):
            if stop > start:
                yield store.tokens[start : stop - (store.tokens[stop - 1] == end_id)]


def evaluate_lambada(model: Model, data: str, options: EvalOptions) -> EvalResult:
    """A word is right only if each of its tokens is the likeliest. Perplexity is per word."""
    sheet = EvalRows.read(data, options, read_table_or_lines)
    column, groups, words = find_text_columns(sheet.rows, options.text)[0], [], []
    texts = [row.text(column, options.text.key).rstrip() or None for row in sheet.rows]
    for index in (scored := sheet.select_answered(texts)):
        text = texts[index] or ""
        context, space, word = text.rpartition(" ")
        if not space:
            raise sheet.rows[index].error("a passage needs a context before its last word")
        groups.append(encode_requests(model.tokenizer, context, [space + word]))
        words.append(word)
    by_row = log_likelihoods(model, groups)
    scores = [score for (score,) in by_row]
    loss = mean_with_stderr("loss", [-score.log_likelihood for score in scores])
    score_perplexity = {"perplexity": to_perplexity(loss["loss"])}
    if "loss_stderr" in loss:
        score_perplexity["perplexity_stderr"] = score_perplexity["perplexity"] * loss["loss_stderr"]
    figures = mean_with_stderr("accuracy", [all(score.hits) for score in scores]) | score_perplexity
    figures |= mean_with_stderr("last_token_accuracy", [score.hits[-1] for score in scores]) | {
        "rows": len(scores)
    }
    figures |= count_cut_rows(model, by_row)
    answers = (
        {"word": word, "correct": all(score.hits), "log_likelihood": score.log_likelihood}
        for word, score in zip(words, scores, strict=True)
    )
    return EvalResult(figures, predictions=sheet.merge_answers(scored, answers))


@torch.no_grad()
def score_masked(model: Model, text: TokenView, context: int | None) -> dict[str, float]:
    longest = model.network.architecture.context
    context = min(longest, 512) if context is None else context
    if not 3 <= context <= longest:
        raise ConfigError(f"Expected 3 <= context ({context}) <= the model's {longest}.")
    parts = list((_short_blanks if model.marks else _masks)(model, text, context))
    nats, right, tokens = (sum(part[index] for part in parts) for index in range(3))
    if not tokens:
        raise DataError("There is no text to score.")
    loss = nats / tokens
    metrics = {"loss": loss, "perplexity": to_perplexity(loss), "accuracy": right / tokens, "tokens": tokens}
    return metrics | count_unknown_tokens(model, iter_documents(text, model.tokenizer.end_id))


def _masks(model: Model, text: TokenView, context: int) -> Sums:
    network, size = model.masked_model, max(1, _BATCH_TOKENS // context)
    passages, masker = cut_by_document(text, context - 2), Masker(model.tokenizer, _PROBABILITY, "token")
    for first in range(0, len(passages), size):
        rows = [
            build_single_row(passage, model.tokenizer).tokens for passage in passages[first : first + size]
        ]
        masked = [masker(row, Stream(0).fork(at).generator()) for at, row in enumerate(rows, start=first)]
        inputs = ScoredInputs.masked(rows, masked).to(network.device)
        loss = network.loss(inputs.tokens, inputs.layout, inputs.targets, inputs.scored)
        assert loss.best is not None  # nothing is being trained
        yield float(loss.total), int(inputs.targets.eq(loss.best).sum()), len(inputs.targets)
        report_progress("Scoring", first + len(rows), len(passages))


def _short_blanks(model: Model, text: TokenView, context: int) -> Sums:
    """The mark that ends each span is a target too."""
    blanker, done = SpanMasker(model.tokenizer), 0

    def pieces(index: int, document: Ids) -> Iterator[KeyedRow[int]]:
        for start in range(0, len(document), context - 2):
            own = document[start : start + context - 2].astype(np.int64)
            yield KeyedRow(
                len(own), blanker(own, "short", Stream(0).fork(index, start).generator()), len(own)
            )

    documents = (pieces(*each) for each in enumerate(iter_documents(text, model.tokenizer.end_id)))
    for size, losses, hits in score_token_rows(
        model.language_model, documents, model.network.architecture.memory
    ):
        yield float(losses.sum()), int(hits.sum()), len(losses)
        report_progress("Scoring", done := done + size, len(text))


def _read_tokens(model: Model, data: str, options: EvalOptions) -> TokenView:
    column = options.text.names[0] if len(options.text.names) == 1 else options.text.names or None
    config = build_config(
        {"data.train": data, "data.valid": 0, "data.text_column": column, "data.encoding": options.encoding}
    )
    views = TextDatasetBuilder(config.data, "DATA").tokenize(model.tokenizer).train.values()
    text = TokenView(stretch for view in views for stretch in view.slices)
    if options.limit is None:
        return text
    return TokenView(text.part(0, int(text.document_lengths()[: options.limit].sum())))


def _read_text(data: str, options: EvalOptions) -> str:
    lines: list[str] = []
    for path in find_eval_files(data, "DATA", options.encoding):
        with open_text(path, options.encoding) as file:
            lines += file
    return "".join(lines[: options.limit])


def evaluate_perplexity(model: Model, data: str, options: EvalOptions) -> EvalResult:
    """Run the `score_perplexity` task on the documents of `data`."""
    if options.wikitext:
        return wikitext_perplexity(model, _read_text(data, options), options.context, options.stride)
    return score_perplexity(model, _read_tokens(model, data, options), options.context, options.stride)


def evaluate_masked(model: Model, data: str, options: EvalOptions) -> EvalResult:
    """Run the `masked` task on the documents of `data`."""
    return EvalResult(score_masked(model, _read_tokens(model, data, options), options.context))


lambada = evaluate_lambada  # MOVING
