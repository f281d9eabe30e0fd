"""Metrics of generated text against references: exact match, ROUGE-L, BLEU and chrF.

Each is a function of tallies that sum over rows. Their libraries are slow to import, so that waits for a use.
"""

import unicodedata
from collections.abc import Sequence
from functools import cache
from itertools import zip_longest
from types import SimpleNamespace
from typing import Any

import numpy as np
import regex
from numpy.typing import NDArray

Tally = NDArray[np.float64]

# In scripts that put no space between words, each character counts as one, as in sacrebleu's `zh` tokenizer.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\u30fc\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_WIDE_PUNCTUATION = r"\u3000-\u303f\uff00-\uffef"
_OWN_TOKEN = regex.compile(rf"[{_UNSPACED}{_WIDE_PUNCTUATION}]\p{{M}}*")
_WORD = regex.compile(r"[\p{L}\p{N}][\p{L}\p{M}\p{N}]*")


def is_exact_match(answer: str, reference: str) -> bool:
    """Return whether two texts are equal, but for white space around them and Unicode's composed forms."""
    return _normalize(answer) == _normalize(reference)


def text_tallies(answers: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, Tally]:
    """Return each metric's sufficient statistics, as [rows, ...]. A row has one reference or several."""
    answers = list(map(_normalize, answers))
    references = [list(map(_normalize, own)) for own in references]
    rows, rouge = list(zip(answers, references, strict=True)), _rouge_scorer()
    spaced = [list(map(space_out, own)) for own in references]
    tallies = {
        "exact_match": [(any(is_exact_match(answer, each) for each in own), 1) for answer, own in rows],
        "rouge_l": [(rouge.score_multi(own, answer)["rougeL"].fmeasure, 1) for answer, own in rows],
        "bleu": _corpus_statistics("bleu", list(map(space_out, answers)), spaced),
        "chrf": _corpus_statistics("chrf", answers, references),
    }
    return {name: np.array(values, np.float64) for name, values in tallies.items()}


def text_metric(name: str, total: Tally) -> float:
    """Return a metric from the sum of its tallies. BLEU and chrF run to 100, and the others to 1."""
    if scorer := _corpus_scorers().get(name):
        return float(scorer._compute_score_from_stats(total.tolist()).score)
    return float(total[0] / total[1])


def _corpus_statistics(name: str, answers: Sequence[str], references: Sequence[Sequence[str]]) -> Any:
    # These are what sacrebleu's own significance tests resample. It has no public name for them.
    return _corpus_scorers()[name]._extract_corpus_statistics(answers, list(zip_longest(*references)))


@cache
def _corpus_scorers() -> dict[str, Any]:
    from sacrebleu.metrics.bleu import BLEU
    from sacrebleu.metrics.chrf import CHRF

    return {"bleu": BLEU(force=True), "chrf": CHRF()}  # `force` only silences a warning of tokenized text


@cache
def _rouge_scorer() -> Any:
    from rouge_score.rouge_scorer import RougeScorer

    return RougeScorer(["rougeL"], tokenizer=SimpleNamespace(tokenize=_split_words))


def _split_words(text: str) -> list[str]:
    """Split ASCII as rouge-score does, and keep the letters of other scripts, which it would drop."""
    return _WORD.findall(space_out(text.lower()))


def space_out(text: str) -> str:
    """Put spaces around each character of the scripts that have none between their words."""
    return _OWN_TOKEN.sub(r" \g<0> ", text)


def _normalize(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip())
