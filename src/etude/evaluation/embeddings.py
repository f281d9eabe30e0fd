"""The `retrieval` and `similarity` tasks, which score a model's vectors by their cosines."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from etude.data.labelled.text_pairs import PairColumns, TextPair
from etude.errors import DataError, ModelError
from etude.evaluation.correlation import correlation, tally_correlations
from etude.evaluation.registry import EvalOptions
from etude.evaluation.result import EvalResult, bootstrap_stderr, mean_with_stderr
from etude.evaluation.rows import EvalRows
from etude.inference.embed import EmbedOptions, Vectors
from etude.inference.model import Model
from etude.inference.sentence_transformers import DOCUMENT, QUERY
from etude.model.config import DECODER, ENCODER
from etude.utils.logging import logger

RETRIEVAL_METRICS = ("recall_at_1", "recall_at_10", "mrr", "ndcg_at_10")
_COSINES_AT_ONCE = 2**24
_DISCOUNTS = 1 / np.log2(np.arange(10) + 2)


class Retrieval(NamedTuple):
    """What searching for one query among all the documents found."""

    scores: list[float]  # of the `RETRIEVAL_METRICS`
    rank: int  # of its first relevant document, from 1
    best: str  # the document that came first


def evaluate_retrieval(model: Model, data: str, options: EvalOptions) -> EvalResult:
    """Search for each distinct anchor among all the positives and negatives of the table."""
    table, scored, pairs = _read_pairs(data, options)
    kept = dict(zip(scored, pairs, strict=True))
    if pairs[0].score is not None:
        if not {pair.score for pair in pairs} <= {0, 1}:
            raise DataError(f"{data} gives its pairs scores, which are for the task `similarity`.")
        pairs = [pair if pair.score else TextPair(pair.anchor, (), pair.positives) for pair in pairs]
    found = retrieve(model, pairs, options.dimensions)
    if not found:
        raise DataError(f"{data} has no pair that matches.")
    metrics: dict[str, float] = {}
    for name, values in zip(
        RETRIEVAL_METRICS, zip(*(each.scores for each in found.values()), strict=True), strict=True
    ):
        metrics |= mean_with_stderr(name, values)
    metrics |= {"rows": len(pairs), "queries": len(found), "documents": len(_list_documents(pairs))}
    answered = {at: found[pair.anchor] for at, pair in kept.items() if pair.anchor in found}
    answers = ({"prediction": each.best, "rank": each.rank} for each in answered.values())
    return EvalResult(metrics, predictions=table.merge_answers(list(answered), answers))


def evaluate_similarity(model: Model, data: str, options: EvalOptions) -> EvalResult:
    """Correlate the cosine of each pair's vectors with its score."""
    table, scored, pairs = _read_pairs(data, options)
    if pairs[0].score is None:
        raise DataError(
            f"{data} has no column of scores. Name one with --label-column, or if all its pairs match, "
            "use the task `retrieval`."
        )
    cosines, scores = find_cosines(model, pairs, options.dimensions), np.array([pair.score for pair in pairs])
    metrics: dict[str, float] = {}
    for name, moments in tally_correlations(cosines, scores).items():
        metrics |= {name: correlation(moments.sum(axis=0)), **bootstrap_stderr(name, moments, correlation)}
    answers = ({"prediction": cosine} for cosine in cosines.tolist())
    return EvalResult(metrics | {"rows": len(pairs)}, predictions=table.merge_answers(scored, answers))


def _read_pairs(data: str, options: EvalOptions) -> tuple[EvalRows, list[int], list[TextPair]]:
    table = EvalRows.read(data, options)
    columns = PairColumns.find(table.rows, options.text, options.label)
    logger.info(columns.describe())
    read = list(map(columns.read, table.rows))
    return table, *table.keep_answered(read)


def retrieve(model: Model, pairs: Sequence[TextPair], dimensions: int | None = None) -> dict[str, Retrieval]:
    """Rank all the documents for each anchor that has a positive. A tie counts against the model."""
    documents = _list_documents(pairs)
    places = {text: place for place, text in enumerate(documents)}
    relevant = defaultdict[str, set[int]](set)
    for pair in pairs:
        for text in pair.positives:
            relevant[pair.anchor].add(places[text])
    queries, found = list(relevant), dict[str, Retrieval]()
    if not queries:
        return found
    query_vectors = _embed(model, queries, QUERY, dimensions)
    document_vectors = _embed(model, documents, DOCUMENT, dimensions)
    size = max(1, _COSINES_AT_ONCE // len(documents))
    for first in range(0, len(queries), size):
        by_query = query_vectors[first : first + size] @ document_vectors.T
        for query, cosines in zip(queries[first : first + size], by_query, strict=True):
            if query in places and places[query] not in relevant[query]:  # it would find only itself
                cosines[places[query]] = -np.inf
            ranks = _rank(cosines, list(relevant[query]))
            gain = _DISCOUNTS[ranks[ranks <= 10] - 1].sum() / _DISCOUNTS[: len(ranks)].sum()
            scores = np.mean(ranks <= 1), np.mean(ranks <= 10), 1 / ranks[0], gain
            found[query] = Retrieval(list(map(float, scores)), int(ranks[0]), documents[cosines.argmax()])
    return found


def _rank(cosines: Vectors, relevant: list[int]) -> NDArray[np.int64]:
    """Return the ranks of the relevant documents, from 1 and in order."""
    own, others = -np.sort(-cosines[relevant]), np.delete(cosines, relevant)
    ahead = [np.count_nonzero(~(others < cosine)) for cosine in own]  # so that NaN comes last
    return np.array(ahead) + np.arange(1, len(own) + 1)


def _list_documents(pairs: Sequence[TextPair]) -> list[str]:
    return list(dict.fromkeys(text for pair in pairs for text in (*pair.positives, *pair.negatives)))


def find_cosines(model: Model, pairs: Sequence[TextPair], dimensions: int | None = None) -> Vectors:
    """Return the cosine of each pair's two texts. Both have the model's default prompt, if it has one."""
    texts = list(dict.fromkeys(text for pair in pairs for text in (pair.anchor, *pair.positives)))
    # A weak model's cosines are all close to 1, where fp32's rounding of a length shows in their correlation.
    embedded = _embed(model, texts, None, dimensions).astype(np.float64)
    embedded /= np.linalg.norm(embedded, axis=1, keepdims=True).clip(min=1e-12)
    vectors = dict(zip(texts, embedded, strict=True))
    return np.array([vectors[pair.anchor] @ vectors[pair.positives[0]] for pair in pairs])


def _embed(model: Model, texts: Sequence[str], prompt: str | None, dimensions: int | None) -> Vectors:
    if (body := model.network.architecture.body) not in (ENCODER, DECODER):
        raise ModelError(f"{model.source} is {body}, and gives no vectors of texts.")
    options = EmbedOptions(normalize=True, prompt=prompt, dimensions=dimensions)
    rows = [[text] for text in texts]
    encoder = model.sentence_encoder(options)
    return np.stack(
        encoder.embed(rows) if encoder else options.embed_texts(model.network, model.tokenizer, rows)
    )
