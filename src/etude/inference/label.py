"""What a network with a task's head says about rows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from etude.data.encoding import Encoded, encode_texts
from etude.data.questions import Question
from etude.data.spans import OUTSIDE, Entity, runs_of
from etude.data.table_output import Ranking
from etude.data.tagged import Tagged
from etude.data.tokenizer import Tokenizer
from etude.data.windows import TagWindow, Windowed, windowed
from etude.inference.batches import by_length
from etude.model.inputs import Inputs
from etude.model.labellers import Labeller
from etude.model.task import Task
from etude.observer import Observer

Answer = dict[str, Any]
_MOST_LISTED, _TOP_FEW = 32, 5  # with more labels than the first, an answer lists only the likeliest


def encoded_for(
    tokenizer: Tokenizer, rows: Sequence[Sequence[str]], seq_len: int, observer: Observer
) -> list[Encoded]:
    encoded = encode_texts(tokenizer, rows, seq_len)
    warning = f"{{count:,}} of {{total:,}} texts were truncated to {seq_len:,} tokens"
    observer.counted(warning, sum(row.truncated for row in encoded), len(rows))
    return encoded


@torch.inference_mode()
def scores_of(
    network: Labeller,
    rows: Sequence[Encoded],
    observer: Observer,
    read: Sequence[Sequence[int]] | None = None,
) -> list[Tensor]:
    """[read, labels] for each row, in the target's own unit."""
    scores, device = dict[int, Tensor](), network.device
    for batch in by_length([len(row.ids) for row in rows], device, observer):
        places = read and [read[index] for index in batch]
        inputs = Inputs.of([rows[index] for index in batch], network.architecture.causal, places)
        values = network.scores(inputs.to(device)).cpu().double() * network.task.scale + network.task.shift
        scores.update(zip(batch, values.split([len(own) for own in places] if places else 1), strict=True))
    return [scores[index] for index in range(len(rows))]


def class_answer(scores: Tensor, task: Task) -> Answer:
    """scores: [labels]"""
    if task.problem == "regression":
        return {"prediction": float(scores[0]) if len(scores) == 1 else scores.tolist()}
    several = task.problem == "multi_label"
    chances = scores.sigmoid() if several else scores.softmax(0)
    chosen = (scores > threshold_logits(task)).nonzero()[:, 0].tolist() if several else [int(scores.argmax())]
    prediction = [task.labels[index] for index in chosen] if several else task.labels[chosen[0]]
    if len(chances) <= _MOST_LISTED:
        return {
            "prediction": prediction,
            "probabilities": dict(zip(task.labels, chances.tolist(), strict=True)),
        }
    shown = {index: float(chances[index]) for index in [*chances.topk(_TOP_FEW).indices.tolist(), *chosen]}
    ranked = sorted(shown, key=lambda index: -shown[index])
    return {"prediction": prediction, "probabilities": Ranking({task.labels[at]: shown[at] for at in ranked})}


def threshold_logits(task: Task) -> Tensor:
    """[labels], or [1] for all: the logit above which each of several labels is chosen."""
    return torch.tensor(task.thresholds or [0.5], dtype=torch.float64).logit()


def choice_scores(
    network: Labeller, tokenizer: Tokenizer, questions: Sequence[Question], observer: Observer
) -> Sequence[Tensor]:
    """[choices] for each question."""
    pairs = [(question.context, choice) for question in questions for choice in question.choices]
    scores = scores_of(network, encoded_for(tokenizer, pairs, network.seq_len, observer), observer)
    return torch.cat(scores).squeeze(1).split([len(question.choices) for question in questions])


def choice_answer(scores: Tensor, question: Question) -> Answer:
    """The prediction is the choice's number, counted as the question's file counts."""
    best = int(scores.argmax())
    return {
        "prediction": best + question.answers_from,
        "choice": question.choices[best],
        "probabilities": scores.softmax(0).tolist(),
    }


def window_rows(windows: Sequence[TagWindow]) -> tuple[list[Encoded], list[range]]:
    """As rows, and where to read each."""
    read = [range(window.own.start + window.shift, window.own.stop + window.shift) for window in windows]
    return [Encoded.of(window.ids) for window in windows], read


def word_tags(text: Windowed, token_labels: Sequence[int], labels: Sequence[str]) -> list[str]:
    return [OUTSIDE if first is None else labels[token_labels[first]] for first in text.first_tokens]


def tag_answers(
    network: Labeller, tokenizer: Tokenizer, rows: Sequence[Tagged], observer: Observer
) -> list[tuple[Windowed, Answer]]:
    """A span's probability is the mean of its words'."""
    texts = [windowed(row, tokenizer, network.seq_len) for row in rows]
    encoded, read = window_rows([window for text in texts for window in text.windows])
    scores, answers = iter(scores_of(network, encoded, observer, read)), []
    for row, text in zip(rows, texts, strict=True):
        best = [next(scores).softmax(dim=1).max(dim=1) for _ in text.windows]
        chances = [chance for part in best for chance in part.values.tolist()]
        tags = word_tags(
            text, [label for part in best for label in part.indices.tolist()], network.task.labels
        )
        spans = []
        for first, last, label in runs_of(tags):
            span = Entity(text.words[first][0], text.words[last - 1][1], label)
            chance = sum(chances[token or 0] for token in text.first_tokens[first:last]) / (last - first)
            spans.append(span._asdict() | {"text": row.text[span.start : span.end], "probability": chance})
        answers.append((text, {"prediction": spans, "predicted_tags": tags}))
    return answers
