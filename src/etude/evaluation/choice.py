"""The `choice` task: multiple choice, by a model trained for it or by a language model's likelihoods."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from etude.data.text.tokenizer import Tokenizer
from etude.errors import ConfigError
from etude.evaluation.likelihood import Request, count_cut_rows, encode_requests, log_likelihoods
from etude.evaluation.registry import EvalOptions
from etude.evaluation.result import EvalResult, mean_with_stderr
from etude.evaluation.rows import EvalRows
from etude.inference.model import Model
from etude.model.config import CHOICE, TaskConfig
from etude.model.heads import TaskNetwork
from etude.tasks.base import Answer, TableSample
from etude.tasks.choice import (
    Question,
    answer_questions,
    find_answer_column,
    find_question_columns,
    read_answers,
)
from etude.tasks.cloze import ClozeRow
from etude.tasks.cloze_scoring import adapt_cloze_task, cloze_answer, cloze_scores
from etude.utils.logging import logger

_ANSWERS_FROM_FLAG = "--answers-from"
_BLANK = re.compile(r"_{2,}|\[MASK\]|(?<!\S)_(?!\w)")


def evaluate_choice(model: Model, data: str, options: EvalOptions) -> EvalResult:
    """Run the `choice` task, in the way that suits the model."""
    network, table = model.network, EvalRows.read(data, options)
    if network.cloze is not None and network.cloze.task.choice_columns:
        return _evaluate_cloze_choice(model, table, options)
    trained = network if isinstance(network, TaskNetwork) and network.kind == CHOICE else None
    task = trained.task if trained else TaskConfig(CHOICE, ())
    sample = TableSample(table.rows, options.text, options.choices)
    columns = find_question_columns(sample, task.text_columns, task.choice_columns)
    label = options.label.with_default(task.label_columns, table.rows[0])
    column = find_answer_column(table.rows, label)
    rows = [*table.rows, *table.shots]
    every, answer_format = read_answers(rows, columns, column, options.answers_from, _ANSWERS_FROM_FLAG)
    logger.info(f"Reading the answer as {answer_format}")
    scored = table.select_answered([question.answer for question in every])
    questions, shots = [every[index] for index in scored], every[len(table.rows) :]
    for row, shot in zip(table.shots, shots, strict=True):
        if shot.answer is None:
            raise row.error("it was drawn as an example, but has no answer")
    cut: dict[str, float] = {}
    if trained is None:
        answers, cut = _answer_by_likelihood(model, questions, shots, options.scoring)
    elif options.shots or options.scoring != EvalOptions.scoring:
        raise ConfigError(
            f"--shots and --scoring are for a language model, but {model.source} has its own head."
        )
    else:
        answers = answer_questions(trained, model.tokenizer, questions)
    return _choice_result(questions, answers, table, scored).with_metrics(cut)


def _evaluate_cloze_choice(model: Model, table: EvalRows, options: EvalOptions) -> EvalResult:
    if options.shots or options.scoring != EvalOptions.scoring:
        raise ConfigError(f"--shots and --scoring do not apply: {model.source} has its own pattern.")
    task = adapt_cloze_task(model.network, TableSample(table.rows, options.text, options.choices))
    label = find_answer_column(table.rows, options.label.with_default([task.label_column], table.rows[0]))
    every = task.read_answers(table.rows, label, options.answers_from, _ANSWERS_FROM_FLAG)
    scored = table.select_answered([question.answer for question in every])
    questions = [every[index] for index in scored]
    scores = cloze_scores(model.network, model.tokenizer, task, questions)
    answers = [cloze_answer(own, question, task) for own, question in zip(scores, questions, strict=True)]
    return _choice_result(questions, answers, table, scored)


def _choice_result(
    questions: Sequence[Question | ClozeRow], answers: Sequence[Answer], table: EvalRows, scored: list[int]
) -> EvalResult:
    metrics: dict[str, float] = {}
    for name, field in (("accuracy", "prediction"), ("accuracy_norm", "prediction_norm")):
        if field in answers[0]:
            right = [a[field] - q.answers_from == q.answer for a, q in zip(answers, questions, strict=True)]
            metrics |= mean_with_stderr(name, right)
    return EvalResult(metrics | {"rows": len(questions)}, predictions=table.merge_answers(scored, answers))


def _answer_by_likelihood(
    model: Model, questions: Sequence[Question], shots: Sequence[Question], scoring: str
) -> tuple[list[dict[str, Any]], dict[str, float]]:
    """Return the answers, and `cut_rows` if some rows were too long for the model."""
    write = _fill_passage if scoring == "passage" else "{} {}".format
    examples = "".join(write(shot.context, shot.choices[shot.answer or 0]) + "\n\n" for shot in shots)
    if scoring == "passage":
        groups = [_encode_passages(model.tokenizer, examples, question) for question in questions]
    else:
        groups = [
            encode_requests(model.tokenizer, examples + q.context, [f" {choice}" for choice in q.choices])
            for q in questions
        ]
    answers, every = [], log_likelihoods(model, groups)
    for question, scores in zip(questions, every, strict=True):
        first = question.answers_from
        sums = np.array([score.log_likelihood for score in scores])
        if scoring == "passage":
            losses = -sums / [len(score.hits) for score in scores]
            answers.append({"prediction": first + int(losses.argmin()), "losses": losses.tolist()})
        else:
            by_length = first + int((sums / [len(choice) for choice in question.choices]).argmax())
            best = by_length if scoring == "normalised" else first + int(sums.argmax())
            answers.append(
                {"prediction": best, "prediction_norm": by_length, "log_likelihoods": sums.tolist()}
            )
    return answers, count_cut_rows(model, every)


def _fill_passage(context: str, choice: str) -> str:
    """Put the choice in the context's first blank and drop any others. With no blank, it comes last."""
    before, *after = _BLANK.split(context)
    return before + choice + "".join(after) if after else f"{context} {choice}"


def _encode_passages(tokenizer: Tokenizer, examples: str, question: Question) -> list[Request]:
    """Encode each passage as CPM scores it: every token that follows another, and the end token."""
    before = [*tokenizer.affixes[0], *tokenizer.encode_pieces([examples])[0]]
    passages = [_fill_passage(question.context, choice) for choice in question.choices]
    encoded = tokenizer.encode_pieces(passages)
    return [Request((*before, *ids, tokenizer.end_id), len(ids) + (1 if before else 0)) for ids in encoded]
