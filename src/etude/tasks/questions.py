"""Extractive question answering: a model points at the start and the end of the answer in a context.

A long context is read in windows that overlap, each with the question before it. A window that does not hold
the whole answer points at its first token, as in BERT (Devlin et al., 2019).
"""

import re
import string
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from tokenizers import Encoding
from torch import Tensor

from etude.data.io.rows import Row
from etude.data.labelled.questions import Question, QuestionColumns, QuestionDatasetBuilder
from etude.data.text.encode import EncodedText, trim_text
from etude.data.text.tokenizer import Tokenizer
from etude.errors import ConfigError
from etude.model.config import ENCODER, TaskConfig
from etude.model.heads import Answerer, TaskNetwork
from etude.tasks.base import (
    NO_TEXT,
    Answer,
    Pipeline,
    TableSample,
    Task,
    check_each_row,
    run_head,
    warn_of_count,
)
from etude.tasks.metrics import safe_divide
from etude.tasks.text_metrics import space_out

WINDOW_TOKENS = 384
USUAL_ANSWER_TOKENS = 30
_QUESTION_SHARE = 1 / 3  # of a window, at most
_OVERLAP_SHARE = 1 / 3
_NO_ANSWER: Answer = dict.fromkeys(["prediction", "start", "end", "score", "no_answer_score"])
_PUNCTUATION = re.compile(f"[{re.escape(string.punctuation)}、。，！？：；（）《》「」]")
_USAGE = """question, context = "Where is the station?", "The station is past the bridge."
inputs = tokenizer(question, context, truncation=True, return_tensors="pt")
outputs = model(**inputs)
start, end = outputs.start_logits.argmax(), outputs.end_logits.argmax()
print(tokenizer.decode(inputs.input_ids[0, start : end + 1]))"""


class Window(NamedTuple):
    """A question with a part of its context, as the model reads them."""

    encoded: EncodedText
    own: range  # the context's tokens that it holds
    outputs: NDArray[np.int64]  # where it may point: at the token that stands for no answer, or at those

    def point_at(self, tokens: range | None) -> tuple[int, int]:
        """Return the `outputs` that mark an answer of these tokens of the context, by their index."""
        if not tokens or tokens[0] not in self.own or tokens[-1] not in self.own:
            return 0, 0
        return 1 + tokens[0] - self.own.start, 1 + tokens[-1] - self.own.start


class WindowedQuestion(NamedTuple):
    """A question with all the windows of its context."""

    question: Question
    windows: list[Window]
    offsets: NDArray[np.int64]  # [the context's tokens, 2]: the characters at which each starts and ends
    truncated: bool  # whether the question lost its end

    @property
    def answer_tokens(self) -> range | None:
        """The tokens of the context that its first reference covers, or None if it has none."""
        if not self.question.references:
            return None
        text, start = self.question.references[0]
        assert start is not None
        covered = np.flatnonzero((self.offsets[:, 1] > start) & (self.offsets[:, 0] < start + len(text)))
        return range(covered[0], covered[-1] + 1) if len(covered) else range(0)


def encode_questions(
    tokenizer: Tokenizer, questions: Sequence[Question], seq_len: int
) -> list[WindowedQuestion]:
    """Cut each question's context into windows of `seq_len` tokens. A context is tokenized only once."""
    backend, longest = tokenizer.literal, int(seq_len * _QUESTION_SHARE)
    pair = backend.encode("a", "a")  # which shows the special tokens around a pair, and the types of all
    room = seq_len - pair.sequence_ids.count(None)
    if room - longest < 2:
        raise ConfigError(f"data.seq_len={seq_len} leaves no room for a question and its context.")
    texts = list(dict.fromkeys(question.context for question in questions))
    contexts = {
        text: (np.array(each.ids, np.int32), np.array(each.offsets, np.int64).reshape(-1, 2))
        for text, each in zip(texts, backend.encode_batch(texts, add_special_tokens=False), strict=True)
    }
    asked = [trim_text(tokenizer, question.question, longest) for question in questions]
    encoded = []
    for question, own in zip(
        questions, backend.encode_batch_fast(asked, add_special_tokens=False), strict=True
    ):
        (context, offsets), ids = contexts[question.context], own.ids[:longest]
        size = room - len(ids)
        overlap = min(int(seq_len * _OVERLAP_SHARE), size // 2)
        starts = range(0, max(1, len(context) - overlap), size - overlap)
        parts = (range(start, min(len(context), start + size)) for start in starts)
        windows = [_build_window(tokenizer, pair, ids, context, part) for part in parts]
        encoded.append(WindowedQuestion(question, windows, offsets, len(own) > longest))
    return encoded


def _build_window(
    tokenizer: Tokenizer, pair: Encoding, question: list[int], context: NDArray[np.int32], own: range
) -> Window:
    """Put the question and a part of the context in the places of the two texts of an encoded `pair`."""
    texts = {0: question, 1: context[own.start : own.stop]}
    pieces, types, first = list[Any](), list[int](), 0
    for id_, type_, text in zip(pair.ids, pair.type_ids, pair.sequence_ids, strict=True):
        if text is None or text in texts:
            first = sum(map(len, pieces)) if text == 1 else first
            pieces.append([id_] if text is None else texts.pop(text))
            types.append(type_ if tokenizer.uses_token_types else 0)
    ids = np.concatenate(pieces).astype(np.int32)
    # XLNet has its classification token last.
    null = len(ids) - 1 if pair.ids[-1] == tokenizer.special_id("cls") else 0
    encoded = EncodedText(ids, np.repeat(types, list(map(len, pieces))).astype(np.int8))
    return Window(encoded, own, np.append(null, np.arange(first, first + len(own))))


def choose_answers(
    questions: Sequence[WindowedQuestion], logits: Tensor, task: TaskConfig, abstains: bool
) -> list[Answer]:
    """Return each question's answer, from [outputs, 2] of logits for all of their windows in order."""
    by_window = iter(logits.split([len(window.outputs) for each in questions for window in each.windows]))
    longest = task.max_answer_tokens or USUAL_ANSWER_TOKENS
    return [
        _choose_answer(each, [next(by_window) for _ in each.windows], longest, abstains) for each in questions
    ]


def _choose_answer(
    question: WindowedQuestion, logits: Sequence[Tensor], longest: int, abstains: bool
) -> Answer:
    """Return the span whose start and end score highest, from [outputs, 2] of logits for each window.

    With `abstains`, there is no answer if every window's first token scores higher.
    """
    spans = [(*_best_span(own[1:], longest), at) for at, own in enumerate(logits) if len(own) > 1]
    null = min(logits, key=lambda own: float(own[0].sum()))
    null_score = float(null.softmax(dim=0)[0].prod())
    best = max(spans, key=lambda span: span[0], default=None)
    if best is None or (abstains and float(null[0].sum()) > best[0]):
        return _NO_ANSWER | {"prediction": "", "score": null_score, "no_answer_score": null_score}
    _, first, last, at = best
    probabilities, skipped = logits[at].softmax(dim=0)[1:], question.windows[at].own.start
    start, end = int(question.offsets[skipped + first, 0]), int(question.offsets[skipped + last, 1])
    text = question.question.context[start:end]
    start += len(text) - len(text.lstrip())  # a token may begin with the space before its word
    score = float(probabilities[first, 0] * probabilities[last, 1])
    values = text.strip(), start, start + len(text.strip()), score, null_score
    return dict(zip(_NO_ANSWER, values, strict=True))


def _best_span(logits: Tensor, longest: int) -> tuple[float, int, int]:
    """Return the highest sum of a start's and an end's logit within `longest` tokens, and both places."""
    longest = min(longest, len(logits))
    ends = F.pad(logits[:, 1], (0, longest - 1), value=-torch.inf).unfold(0, longest, 1)
    sums = logits[:, :1] + ends  # [starts, longest]
    first, length = divmod(int(sums.argmax()), longest)
    return float(sums[first, length]), first, first + length


def answer_questions(
    network: TaskNetwork, tokenizer: Tokenizer, questions: Sequence[Question], abstains: bool
) -> list[Answer]:
    """Return the model's answer to each question."""
    task = network.task
    encoded = encode_questions(tokenizer, questions, task.seq_len or min(WINDOW_TOKENS, network.seq_len))
    warning = "{count:,} of {total:,} questions were truncated to a third of the model's window"
    warn_of_count(warning, sum(each.truncated for each in encoded), len(encoded))
    windows = [window for each in encoded for window in each.windows]
    scores = run_head(
        network, [each.encoded for each in windows], [each.outputs.tolist() for each in windows]
    )
    return choose_answers(encoded, scores, task, abstains)


def score_answer(answer: str, question: Question) -> tuple[float, float]:
    """Return SQuAD's exact match and F1, each the best over the references (Rajpurkar et al., 2016)."""
    words = _normalize(answer)
    references = list(filter(None, (_normalize(each.text) for each in question.references))) or [[]]
    return float(words in references), max(_word_f1(words, reference) for reference in references)


def _normalize(text: str) -> list[str]:
    return space_out(re.sub(r"\b(a|an|the)\b", " ", _PUNCTUATION.sub("", text.lower()))).split()


def _word_f1(words: list[str], reference: list[str]) -> float:
    if not (words or reference):
        return 1.0
    return 2 * (Counter(words) & Counter(reference)).total() / (len(words) + len(reference))


def _build_pipeline(network: TaskNetwork, tokenizer: Tokenizer, sample: TableSample) -> Pipeline[Answer]:
    named = sample.text.with_default(network.task.text_columns, sample.rows[0])
    columns = QuestionColumns.find(sample.rows, named, None)

    def run(rows: Sequence[Row]) -> list[Answer]:
        questions = list(map(columns.read, rows))
        whole = list(filter(None, questions))
        warning = "{count:,} of {total:,} rows lack their question or context, so their prediction is null"
        warn_of_count(warning, len(rows) - len(whole), len(rows))
        answers = iter(answer_questions(network, tokenizer, whole, network.task.abstains))
        return [next(answers) if question else dict(_NO_ANSWER) for question in questions]

    inputs = [columns.question, columns.context]
    return Pipeline(inputs, run, _NO_ANSWER, NO_TEXT, check=check_each_row(columns.read))


def _metrics(tallies: Mapping[str, Tensor], task: TaskConfig) -> dict[str, float]:
    if "scores" not in tallies:  # as in training, where a step has only some windows of a question
        return {}
    exact, f1, questions = tallies["scores"].tolist()
    return {"exact_match": safe_divide(exact, questions), "f1": safe_divide(f1, questions)}


QUESTION_ANSWERING = Task(
    kind=Answerer.kind,
    reader=QuestionDatasetBuilder,
    head=Answerer,
    stock_class="ForQuestionAnswering",
    metrics=_metrics,
    pipeline=_build_pipeline,
    title="question-answering model",
    hub_task="question-answering",
    peft_task="QUESTION_ANS",
    bodies=(ENCODER,),
    outputs=("start", "end"),
    usage=_USAGE,
    per_token=True,
    reads_pairs=True,
)
