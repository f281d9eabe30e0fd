"""An answer for each row of a table, by the kind of the model."""

from collections.abc import Sequence
from dataclasses import replace

from etude.data.clips import Fault
from etude.data.cloze import ClozeTask
from etude.data.columns import Asked, text_columns
from etude.data.patterns import renamed
from etude.data.questions import QuestionColumns
from etude.data.rows import Row, plain_name
from etude.data.tagged import TagColumns
from etude.data.tokenizer import Tokenizer
from etude.errors import DataError, ModelError
from etude.inference.cloze import cloze_answer, cloze_scores
from etude.inference.fill import fill_blanks, fill_masks
from etude.inference.label import (
    Answer,
    choice_answer,
    choice_scores,
    class_answer,
    encoded_for,
    scores_of,
    tag_answers,
)
from etude.inference.listen import audio_scores, clips_in, usable
from etude.model.labellers import Labeller
from etude.model.listeners import AudioClassifier
from etude.model.networks import InfillingLM, Network, TokenPredictor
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
    if isinstance(network, AudioClassifier):
        return _label_recordings(network, rows, text, observer)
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


def _label_recordings(
    network: AudioClassifier, rows: Sequence[Row], audio: Asked, observer: Observer
) -> list[Answer]:
    found, faults = clips_in(network, rows, audio, observer)
    if faults:
        observer.warn(faults)
    scores = iter(audio_scores(network, list(usable(found).values()), observer))
    return [
        {"prediction": None, "error": each.reason}
        if isinstance(each, Fault)
        else class_answer(next(scores), network.task)
        for each in found
    ]


def cloze_rows(
    network: Network,
    tokenizer: Tokenizer,
    rows: Sequence[Row],
    text: Asked,
    choices: Asked,
    observer: Observer,
) -> list[Answer]:
    task = cloze_task(network, rows, text, choices)
    questions = [task.question(row) for row in rows]
    scores = cloze_scores(network, tokenizer, task, questions, observer)
    return [cloze_answer(own, question, task) for own, question in zip(scores, questions, strict=True)]


def cloze_task(network: Network, rows: Sequence[Row], text: Asked, choices: Asked) -> ClozeTask:
    """The model's own, for a table that may call its columns otherwise."""
    assert network.cloze is not None
    task = network.cloze.task
    own = list(task.text_columns)
    if task.choice_columns:
        found = question_columns(task, rows, text, choices)
        columns, task = found.context, replace(task, choice_columns=found.choices)
    elif len(own) > 2:
        columns = text.names or own
    else:
        columns = text_columns(rows, text.or_else(own, rows[0]), [task.label_column])
    _check_count(rows, own, columns, text)
    if sorted(map(plain_name, columns)) == sorted(map(plain_name, own)):
        return task
    if not set(task.pattern.columns) <= set(own):
        raise ModelError(
            "The text_columns in the model's etude_cloze.json or model.json are not its pattern's."
        )
    return replace(task, text=renamed(task.text, dict(zip(own, columns, strict=True))))


def fill_rows(
    network: TokenPredictor, tokenizer: Tokenizer, rows: Sequence[Row], text: Asked, observer: Observer
) -> list[Answer]:
    column, answers = text_columns(rows, text)[0], []
    fill = fill_blanks if isinstance(network, InfillingLM) else fill_masks
    for answer in fill(
        network, tokenizer, [row.text(column, text.key) for row in rows], [r.place for r in rows]
    ):
        answers.append(answer)
        observer.working("Predicting", len(answers), len(rows))
    if unmasked := sum(not (answer.get("masks") or answer.get("fills")) for answer in answers):
        observer.warn(f"{unmasked} row(s) have no [MASK], and are returned as they are")
    return answers


def class_columns(task: Task, rows: Sequence[Row], text: Asked) -> list[str]:
    """Those that the model was trained on, if the table has them."""
    columns = text_columns(rows, text.or_else(task.text_columns, rows[0]), task.label_columns)
    _check_count(rows, task.text_columns, columns, text)
    return columns


def _check_count(rows: Sequence[Row], own: Sequence[str], found: Sequence[str], text: Asked) -> None:
    if own and len(found) != len(own):
        raise DataError(
            f"{rows[0].path}: the model reads {' and '.join(own)}. Name {len(own)} column(s) with {text.key}."
        )


def question_columns(
    task: Task | ClozeTask | None, rows: Sequence[Row], text: Asked, choices: Asked
) -> QuestionColumns:
    if task:
        text = text.or_else(task.text_columns, rows[0])
        choices = choices.or_else(task.choice_columns, rows[0])
    return QuestionColumns.find(rows, text, choices)
