"""The `perplexity`, `masked` and `lambada` tasks: how well a language model predicts a text."""

import math
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from etude.config.settings import build_config
from etude.data.collate import ScoredInputs
from etude.data.io.columns import find_text_columns
from etude.data.io.downloads import command_cache
from etude.data.io.tables import read_table_or_lines
from etude.data.io.text_files import open_text
from etude.data.text.corpus import TextDatasetBuilder
from etude.data.text.masking import Masker, SpanMasker, TokenRow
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
from etude.evaluation.passages import score_passages, score_replaced_tokens, sum_by_row
from etude.evaluation.registry import EvalOptions
from etude.evaluation.result import EvalResult, mean_with_stderr, ratio_with_stderr
from etude.evaluation.rows import EvalRows, count_unknown_tokens, find_eval_files
from etude.inference.model import Model
from etude.model.long_context import lengthened
from etude.model.networks import Discriminator
from etude.tasks.base import join_batches
from etude.utils.logging import report_progress
from etude.utils.rng import Stream

_WIKITEXT_REPLACEMENTS = (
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
_MASK_PROBABILITY = 0.15
_Sums = NDArray[np.float64]  # [rows, 3]: nats, targets that were the likeliest, and targets


class _Document(NamedTuple):
    before: int  # the token that its first is predicted from
    tokens: Ids


class _Window(NamedTuple):
    document: int
    inputs: Ids
    targets: Ids  # of its last positions; the earlier ones are context


def evaluate_perplexity(model: Model, data: str, options: EvalOptions) -> EvalResult:
    """Run the `perplexity` task on the documents of `data`."""
    with _with_context(model, options):
        if options.wikitext:
            return _score_wikitext(model, data, options)
        return score_perplexity(model, _read_tokens(model, data, options), options.context, options.stride)


def evaluate_masked(model: Model, data: str, options: EvalOptions) -> EvalResult:
    """Run the `masked` task on the documents of `data`."""
    with _with_context(model, options):
        text = _read_tokens(model, data, options)
        return EvalResult(score_masked(model, text, options.context, options.mask_probability))


def _with_context(model: Model, options: EvalOptions) -> AbstractContextManager[None]:
    """Stretch the model's positions as far as the options ask. Relative ones have a reach of their own."""
    is_relative = model.network.architecture.positions == "relative"
    return lengthened(
        model.network, None if is_relative else options.context, options.rope_theta, options.rope_factor
    )


def evaluate_lambada(model: Model, data: str, options: EvalOptions) -> EvalResult:
    """Run LAMBADA (Paperno et al., 2016), which asks for the last word of each passage.

    A word is right only if each of its tokens is the likeliest. Perplexity is per word.
    """
    table = EvalRows.read(data, options, read_table_or_lines)
    column, groups, words = find_text_columns(table.rows, options.text)[0], [], []
    texts = [row.text(column, options.text.key).rstrip() or None for row in table.rows]
    scored = table.select_answered(texts)
    for index in scored:
        context, space, word = (texts[index] or "").rpartition(" ")
        if not space:
            raise table.rows[index].error("a passage needs a context before its last word")
        groups.append(encode_requests(model.tokenizer, context, [space + word]))
        words.append(word)
    by_row = log_likelihoods(model, groups)
    scores = [score for (score,) in by_row]
    loss = mean_with_stderr("loss", [-score.log_likelihood for score in scores])
    metrics = mean_with_stderr("accuracy", [all(score.hits) for score in scores])
    metrics["perplexity"] = to_perplexity(loss["loss"])
    if "loss_stderr" in loss:
        metrics["perplexity_stderr"] = metrics["perplexity"] * loss["loss_stderr"]
    metrics |= mean_with_stderr("last_token_accuracy", [score.hits[-1] for score in scores])
    metrics |= {"rows": len(scores), **count_cut_rows(model, by_row)}
    answers = (
        {"word": word, "correct": all(score.hits), "log_likelihood": score.log_likelihood}
        for word, score in zip(words, scores, strict=True)
    )
    return EvalResult(metrics, predictions=table.merge_answers(scored, answers))


def _read_tokens(model: Model, data: str, options: EvalOptions) -> TokenView:
    column = options.text.names[0] if len(options.text.names) == 1 else options.text.names or None
    settings = {"data.train": data, "data.valid": 0, "data.cache": command_cache().folder}
    config = build_config(settings | {"data.text_column": column, "data.encoding": options.encoding})
    views = TextDatasetBuilder(config.data, "DATA").tokenize(model.tokenizer).train.values()
    text = TokenView(stretch for view in views for stretch in view.slices)
    if options.limit is None:
        return text
    return TokenView(text.part(0, int(text.document_lengths()[: options.limit].sum())))


def detokenize_wikitext(text: str) -> str:
    """Undo WikiText's tokenization, as is done for GPT-2's and Megatron-LM's published results."""
    for pattern, replacement in _WIKITEXT_REPLACEMENTS:
        text = re.sub(pattern, replacement, text)
    return text


def bits_per_byte(nats: float, size: float) -> float:
    """Convert the summed loss over a text of `size` bytes to bits per byte."""
    return nats / math.log(2) / size if size else math.nan


def to_perplexity(loss: float) -> float:
    """Return the exponential of a loss, or infinity where that would overflow."""
    return math.exp(loss) if loss < 700 or math.isnan(loss) else math.inf


def score_perplexity(model: Model, text: TokenView, context: int | None, stride: int | None) -> EvalResult:
    """Score every token once, each document on its own, in windows of `context` that advance by `stride`."""
    tokenizer = model.tokenizer
    documents = [_Document(tokenizer.start_id, ids) for ids in iter_documents(text, tokenizer.end_id)]
    return _score_documents(model, documents, context, stride)


def _score_wikitext(model: Model, data: str, options: EvalOptions) -> EvalResult:
    """Score the whole text as one document, but for its first token."""
    lines: list[str] = []
    for path in find_eval_files(data, "DATA", options.encoding):
        with open_text(path, options.encoding) as file:
            lines += file
    text, context = "".join(lines[: options.limit]), options.context
    ids = np.array(model.tokenizer.encode_pieces([detokenize_wikitext(text)])[0] or [0])
    stride = options.stride or min(_WIKITEXT_STRIDE, context or model.max_tokens)
    words = len(text.strip().split(" ")) - 1  # the data set's own tokens, of which a line end is one
    return _score_documents(model, [_Document(ids[0], ids[1:])], context, stride, words)


@torch.no_grad()
def _score_documents(
    model: Model,
    documents: list[_Document],
    context: int | None,
    stride: int | None,
    words: int | None = None,
) -> EvalResult:
    network, marks = model.language_model, model.marks
    context, stride = _window_sizes(model, context, stride)
    counts = np.array([len(document.tokens) for document in documents], dtype=np.int64)
    tokens = int(counts.sum())
    if not tokens:
        raise DataError("There is no text to score.")
    # A model with XL memory keeps there what the windows would share, and does not read it again.
    memory = network.architecture.memory and network.architecture.memory + context - stride

    def iter_rows(index: int) -> Iterator[KeyedRow[_Window]]:
        for window in _windows(index, documents[index], None if memory else context, stride):
            row = TokenRow(window.inputs, window.targets)
            if marks:
                row = marks.build_continuation([*window.inputs, window.targets[-1]], len(window.targets))
            yield KeyedRow(window, row, len(window.inputs))

    nats, done, size, words_seen = np.zeros(len(documents)), 0, 0, 0
    for window, losses, _ in score_token_rows(network, map(iter_rows, range(len(documents))), memory):
        nats[window.document] += losses.sum(dtype=np.float64)
        done, size = done + len(losses), size + int(model.tokenizer.token_bytes[window.targets].sum())
        words_seen += _count_words(model.tokenizer, window)
        report_progress("Scoring", done, tokens)
    total, words = float(nats.sum()), words_seen if words is None else words
    metrics = _token_metrics(nats, counts) | {
        "word_perplexity": to_perplexity(total / words) if words else math.nan,
        "byte_perplexity": 2 ** bits_per_byte(total, size),
        "bits_per_byte": bits_per_byte(total, size),
    }
    metrics |= {"tokens": tokens, "words": words, "bytes": size, "context": context, "stride": stride}
    metrics |= {"memory": memory} if memory else {}
    metrics |= count_unknown_tokens(model, (document.tokens for document in documents))
    predictions = [
        {"document": index + 1, "tokens": count, "log_likelihood": -own}
        for index, (count, own) in enumerate(zip(counts.tolist(), nats.tolist(), strict=True))
    ]
    return EvalResult(metrics, predictions=predictions)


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


def _token_metrics(nats: NDArray[np.float64], counts: NDArray[Any]) -> dict[str, float]:
    """Return loss and perplexity with their standard errors, from the sums of each document."""
    loss = ratio_with_stderr("loss", nats, counts)
    metrics = {"loss": loss["loss"], "perplexity": to_perplexity(loss["loss"])} | loss
    if "loss_stderr" in loss:
        metrics["perplexity_stderr"] = metrics["perplexity"] * loss["loss_stderr"]
    return metrics


def _count_words(tokenizer: Tokenizer, window: _Window) -> int:
    """Count the words that begin among the targets. The token before those may have begun the first."""
    before = [int(window.inputs[-len(window.targets)])]
    whole = tokenizer.decode(before + window.targets.tolist())
    return len(whole.split()) - len(tokenizer.decode(before).split())


def _windows(index: int, document: _Document, context: int | None, stride: int) -> Iterator[_Window]:
    """Yield a document's windows. Without a `context`, they are segments that do not overlap."""
    (before, tokens), scored = document, 0
    while scored < len(tokens):
        stop = min(len(tokens), scored + (stride if scored else context or stride))
        start = max(0, stop - context) if context else scored
        inputs = np.concatenate([[tokens[start - 1] if start else before], tokens[start : stop - 1]])
        yield _Window(index, inputs.astype(np.int64), tokens[scored:stop].astype(np.int64))
        scored = stop


def iter_documents(text: TokenView, end_id: int) -> Iterator[Ids]:
    """Yield each document's tokens without the end token, which is the store's and not the text's."""
    return (tokens[:-1] if tokens[-1] == end_id else tokens for tokens in text.documents())


@torch.no_grad()
def score_masked(
    model: Model, text: TokenView, context: int | None, probability: float | None = None
) -> dict[str, float]:
    """Score how well a model restores a text, or ELECTRA finds what was replaced, the same way each time."""
    longest = model.network.architecture.context
    context = min(longest, 512) if context is None else context
    if not 3 <= context <= longest:
        raise ConfigError(f"Expected 3 <= context ({context}) <= the model's {longest}.")
    if not len(text):
        raise DataError("There is no text to score.")
    if isinstance(model.network, Discriminator):
        metrics = score_replaced_tokens(model, text, context, probability)
    else:
        score = _score_blanks if model.marks else _score_masks
        nats, right, counts = score(model, text, context, probability).T
        if not counts.any():
            raise DataError("There is no text to score.")
        metrics = _token_metrics(nats, counts) | ratio_with_stderr("accuracy", right, counts)
        metrics |= {"tokens": int(counts.sum()), "rows": len(counts)}
    return metrics | count_unknown_tokens(model, iter_documents(text, model.tokenizer.end_id))


def _score_masks(model: Model, text: TokenView, context: int, probability: float | None) -> _Sums:
    network, masker = model.masked_model, Masker(model.tokenizer, probability or _MASK_PROBABILITY, "token")

    def run(rows: list[Ids], places: list[int]) -> Tensor:
        masked = [masker(row, Stream(0).fork(at).generator()) for row, at in zip(rows, places, strict=True)]
        inputs = ScoredInputs.masked(rows, masked).to(network.device)
        loss = network.loss(inputs.tokens, inputs.layout, inputs.targets, inputs.scored)
        assert loss.best is not None  # nothing is being trained
        values = [loss.each, inputs.targets == loss.best, torch.ones_like(loss.each)]
        return sum_by_row(values, inputs.layout, inputs.scored)

    return join_batches(score_passages(run, text, context, model.tokenizer)).double().numpy()


def _score_blanks(model: Model, text: TokenView, context: int, probability: float | None) -> _Sums:
    """Score short blanks. The token that ends each span is a target too."""
    if probability:
        raise ConfigError(f"--mask-probability is for a masked model, but {model.source} fills blanks.")
    masker, done, sums = SpanMasker(model.tokenizer), 0, []

    def iter_rows(index: int, document: Ids) -> Iterator[KeyedRow[int]]:
        for start in range(0, len(document), context - 2):
            own = document[start : start + context - 2].astype(np.int64)
            row = masker(own, "short", Stream(0).fork(index, start).generator())
            yield KeyedRow(len(own), row, len(own))

    documents = (iter_rows(*each) for each in enumerate(iter_documents(text, model.tokenizer.end_id)))
    network = model.language_model
    for size, losses, hits in score_token_rows(network, documents, network.architecture.memory):
        sums.append((losses.sum(), hits.sum(), len(losses)))
        done += size
        report_progress("Scoring", done, len(text))
    return np.array(sums, np.float64).reshape(-1, 3)
