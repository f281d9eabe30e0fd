"""An answer for each row of a table, by the kind of the model."""

from collections.abc import Sequence
from dataclasses import replace

from etude.data.audio.clips import BadClip
from etude.data.io.columns import ColumnChoice, find_text_columns
from etude.data.io.rows import CHUNK_ROWS, Row, normalize_name
from etude.data.labelled.choices import QuestionColumns
from etude.data.labelled.cloze import ClozeTask, renamed
from etude.data.labelled.tagging import TagColumns
from etude.data.text.tokenizer import Tokenizer
from etude.errors import DataError, ModelError
from etude.inference.batching import Pipeline, check_header, row_by_row, warn_of_count
from etude.inference.classify import (
    Answer,
    ClipFinder,
    audio_scores,
    choice_answer,
    choice_scores,
    class_answer,
    encode_rows,
    run_head,
    tag_answers,
    usable_clips,
)
from etude.inference.cloze import cloze_answer, cloze_scores
from etude.inference.generate import fill_blanks, fill_masks
from etude.model.heads import AudioClassifier, TaskNetwork
from etude.model.networks import InfillingLM, Network, TokenPredictor
from etude.model.task import CHOICE, TAGGING, TaskConfig
from etude.utils.logging import logger, report_progress

_MOST_SCORES = 2**22  # held at a time: a chunk's rows times the labels
_NO_TEXT = "no text, so their prediction is null"
_NO_CHOICE: Answer = dict.fromkeys(["prediction", "choice", "probabilities"])


def labelling(
    network: TaskNetwork,
    tokenizer: Tokenizer,
    sample: Sequence[Row],
    text: ColumnChoice,
    choices: ColumnChoice,
) -> Pipeline[Answer]:
    """A model with a task's head, set to read tables like the one that `sample` is from."""
    if isinstance(network, AudioClassifier):
        return _labelling_recordings(network, sample, text)
    if network.task.kind == TAGGING:
        return _tagging(network, tokenizer, sample, text)
    if network.task.kind == CHOICE:
        return _choosing(network, tokenizer, sample, text, choices)
    columns = find_input_columns(network.task, sample, text)
    check_header(sample, columns, [*text.names, *network.task.text_columns], text.key)

    def texts(row: Row) -> list[str]:
        return [row.text(column, text.key) for column in columns]

    def run(rows: Sequence[Row]) -> list[Answer]:
        encoded = encode_rows(tokenizer, list(map(texts, rows)), network.seq_len)
        scores = run_head(network, encoded)
        return [class_answer(row[0], network.task) for row in scores]

    at_once = max(1, min(CHUNK_ROWS, _MOST_SCORES // max(1, len(network.task.labels))))
    return Pipeline(columns, run, _no_class(network.task), _NO_TEXT, at_once, row_by_row(texts))


def _tagging(
    network: TaskNetwork, tokenizer: Tokenizer, sample: Sequence[Row], text: ColumnChoice
) -> Pipeline[Answer]:
    columns = TagColumns.find(sample, text.with_default(network.task.text_columns, sample[0]))
    check_header(sample, [columns.text], [*text.names, *network.task.text_columns], text.key)
    fields = ["prediction", "predicted_tags"] if columns.of_words else ["prediction"]

    def run(rows: Sequence[Row]) -> list[Answer]:
        answers = tag_answers(network, tokenizer, [columns.tagged(row) for row in rows])
        return [{name: answer[name] for name in fields} for _, answer in answers]

    return Pipeline([columns.text], run, dict.fromkeys(fields), _NO_TEXT, check=row_by_row(columns.tagged))


def _choosing(
    network: TaskNetwork,
    tokenizer: Tokenizer,
    sample: Sequence[Row],
    text: ColumnChoice,
    choices: ColumnChoice,
) -> Pipeline[Answer]:
    task = network.task
    columns = find_question_columns(task, sample, text, choices)
    columns = columns.counting_like(sample, task.label_columns, task.answers_from)

    def run(rows: Sequence[Row]) -> list[Answer]:
        questions = [columns.question(row) for row in rows]
        return list(map(choice_answer, choice_scores(network, tokenizer, questions), questions))

    return Pipeline(
        [*columns.context, *columns.choices], run, _NO_CHOICE, _NO_TEXT, check=row_by_row(columns.question)
    )


def _labelling_recordings(
    network: AudioClassifier, sample: Sequence[Row], audio: ColumnChoice
) -> Pipeline[Answer]:
    finder, no_class = ClipFinder(network, sample, audio), _no_class(network.task)

    def run(rows: Sequence[Row]) -> list[Answer]:
        found, faults = finder.clips(rows)
        if faults:
            logger.warning(faults)
        clips = list(usable_clips(found).values())
        scores = iter(audio_scores(network, clips) if clips else ())
        return [
            {"prediction": None, "error": each.reason}
            if isinstance(each, BadClip)
            else class_answer(next(scores), network.task)
            for each in found
        ]

    return Pipeline([finder.column], run, no_class, "no recording, so their prediction is null")


def _no_class(task: TaskConfig) -> Answer:
    return dict.fromkeys(["prediction"] if task.problem == "regression" else ["prediction", "probabilities"])


def answering_cloze(
    network: Network, tokenizer: Tokenizer, sample: Sequence[Row], text: ColumnChoice, choices: ColumnChoice
) -> Pipeline[Answer]:
    """A language model that was fine-tuned to answer in a pattern's blank."""
    task = adapt_cloze_task(network, sample, text, choices)
    if task.choice_columns:
        columns = QuestionColumns([], list(task.choice_columns))
        counting = columns.counting_like(sample, [task.label_column], task.answers_from)
        task = replace(task, answers_from=counting.answers_from)

    def run(rows: Sequence[Row]) -> list[Answer]:
        questions = [task.question(row) for row in rows]
        scores = cloze_scores(network, tokenizer, task, questions)
        return [cloze_answer(own, question, task) for own, question in zip(scores, questions, strict=True)]

    for column in task.pattern.columns:
        if not any(row.has(column) for row in sample):
            sample[0].value(column, text.key)  # which raises: or else every row would pass for empty
    nothing = dict.fromkeys(["prediction", "probabilities"]) if task.labels else _NO_CHOICE
    return Pipeline(
        [*task.pattern.columns, *task.choice_columns], run, nothing, _NO_TEXT, check=row_by_row(task.question)
    )


def adapt_cloze_task(
    network: Network, rows: Sequence[Row], text: ColumnChoice, choices: ColumnChoice
) -> ClozeTask:
    """The model's own, for a table that may call its columns otherwise."""
    assert network.cloze is not None
    task = network.cloze.task
    own = list(task.text_columns)
    if task.choice_columns:
        found = find_question_columns(task, rows, text, choices)
        columns, task = found.context, replace(task, choice_columns=found.choices)
    elif len(own) > 2:
        columns = text.names or own
    else:
        columns = find_text_columns(rows, text.with_default(own, rows[0]), [task.label_column])
    _check_count(rows, own, columns, text)
    if sorted(map(normalize_name, columns)) == sorted(map(normalize_name, own)):
        return task
    if not set(task.pattern.columns) <= set(own):
        raise ModelError(
            "The text_columns in the model's etude_cloze.json or model.json are not its pattern's."
        )
    return replace(task, text=renamed(task.text, dict(zip(own, columns, strict=True))))


def filling(
    network: TokenPredictor, tokenizer: Tokenizer, sample: Sequence[Row], text: ColumnChoice
) -> Pipeline[Answer]:
    """A masked or an infilling language model, which fills each `[MASK]` of a text."""
    column = find_text_columns(sample, text)[0]
    check_header(sample, [column], text.names, text.key)
    fill, field = (fill_blanks, "fills") if isinstance(network, InfillingLM) else (fill_masks, "masks")

    def run(rows: Sequence[Row]) -> list[Answer]:
        texts, answers = [row.text(column, text.key) for row in rows], []
        for answer in fill(network, tokenizer, texts, [row.place for row in rows]):
            answers.append(answer)
            report_progress("Predicting", len(answers), len(rows))
        unmasked = sum(not answer[field] for answer in answers)
        warn_of_count("{count:,} row(s) have no [MASK], and are returned as they are", unmasked, len(rows))
        return answers

    return Pipeline([column], run, dict.fromkeys(["prediction", field]), _NO_TEXT)


def find_input_columns(task: TaskConfig, rows: Sequence[Row], text: ColumnChoice) -> list[str]:
    """Those that the model was trained on, if the table has them."""
    columns = find_text_columns(rows, text.with_default(task.text_columns, rows[0]), task.label_columns)
    _check_count(rows, task.text_columns, columns, text)
    return columns


def _check_count(rows: Sequence[Row], own: Sequence[str], found: Sequence[str], text: ColumnChoice) -> None:
    if own and len(found) != len(own):
        raise DataError(
            f"{rows[0].path}: the model reads {' and '.join(own)}. Name {len(own)} column(s) with {text.key}."
        )


def find_question_columns(
    task: TaskConfig | ClozeTask | None, rows: Sequence[Row], text: ColumnChoice, choices: ColumnChoice
) -> QuestionColumns:
    if task:
        text = text.with_default(task.text_columns, rows[0])
        choices = choices.with_default(task.choice_columns, rows[0])
    return QuestionColumns.find(rows, text, choices)
