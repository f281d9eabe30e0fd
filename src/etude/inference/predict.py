"""An answer for each row of a table, by the kind of the model."""

from collections.abc import Sequence

from etude.data.columns import Asked, text_columns
from etude.data.questions import QuestionColumns
from etude.data.rows import Row
from etude.data.tagged import TagColumns
from etude.data.tokenizer import Tokenizer
from etude.errors import DataError
from etude.inference.fill import fill_masks
from etude.inference.label import (
    Answer,
    choice_answer,
    choice_scores,
    class_answer,
    encoded_for,
    scores_of,
    tag_answers,
)
from etude.model.labellers import Labeller
from etude.model.networks import TokenPredictor
from etude.model.task import CHOICE, TAGGING, Task
from etude.observer import Observer


def label_rows(
    network: Labeller,
    tokenizer: Tokenizer,
    rows: Sequence[Row],
    text: Asked,
    choices: Asked,
    observer: Observer,
) -> list[Answer]:
    task = network.task
    if task.kind == TAGGING:
        tagging = TagColumns.find(rows, text.or_else(task.text_columns, rows[0]))
        answers = tag_answers(network, tokenizer, [tagging.tagged(row) for row in rows], observer)
        return [answer if tagging.of_words else {"prediction": answer["prediction"]} for _, answer in answers]
    if task.kind == CHOICE:
        questions = list(map(question_columns(task, rows, text, choices).question, rows))
        return list(map(choice_answer, choice_scores(network, tokenizer, questions, observer), questions))
    columns = class_columns(task, rows, text)
    texts = [[row.text(column, text.key) for column in columns] for row in rows]
    scores = scores_of(network, encoded_for(tokenizer, texts, network.seq_len, observer), observer)
    return [class_answer(row[0], task) for row in scores]


def fill_rows(
    network: TokenPredictor, tokenizer: Tokenizer, rows: Sequence[Row], text: Asked, observer: Observer
) -> list[Answer]:
    column, answers = text_columns(rows, text)[0], []
    for answer in fill_masks(
        network, tokenizer, [row.text(column, text.key) for row in rows], [r.place for r in rows]
    ):
        answers.append(answer)
        observer.working("Predicting", len(answers), len(rows))
    if unmasked := sum(not answer["masks"] for answer in answers):
        observer.warn(f"{unmasked} row(s) have no [MASK], and are returned as they are")
    return answers


def class_columns(task: Task, rows: Sequence[Row], text: Asked) -> list[str]:
    """Those that the model was trained on, if the table has them."""
    columns = text_columns(rows, text.or_else(task.text_columns, rows[0]), task.label_columns)
    if task.text_columns and len(columns) != len(task.text_columns):
        raise DataError(
            f"{rows[0].path}: the model reads {' and '.join(task.text_columns)}. "
            f"Name {len(task.text_columns)} column(s) with {text.key}."
        )
    return columns


def question_columns(task: Task | None, rows: Sequence[Row], text: Asked, choices: Asked) -> QuestionColumns:
    if task:
        text, choices = (
            text.or_else(task.text_columns, rows[0]),
            choices.or_else(task.choice_columns, rows[0]),
        )
    return QuestionColumns.find(rows, text, choices)
