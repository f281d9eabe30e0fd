"""Scoring a classifier or a regressor, or a language model by label words."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from etude.data.clips import sounding_columns
from etude.data.columns import label_columns, text_columns, usual_columns
from etude.data.labels import Labelling, Target, find_names, target_array
from etude.data.patterns import Pattern
from etude.errors import ConfigError, ModelError
from etude.evaluation.classes import class_details, class_figures, class_tallies, macro_f1, marked
from etude.evaluation.findings import Findings, resampled_error, with_error
from etude.evaluation.label_words import word_scores
from etude.evaluation.options import Options
from etude.evaluation.sheet import Sheet
from etude.inference.cloze import cloze_scores
from etude.inference.label import class_answer, encoded_for, scores_of
from etude.inference.listen import audio_scores, check_text, clips_in, usable
from etude.inference.model import Model
from etude.inference.predict import class_columns, cloze_task
from etude.model.labellers import Labeller
from etude.model.listeners import AudioClassifier
from etude.model.task import CLASSIFICATION, Task
from etude.observer import Observer


def classify(model: Model, data: str, options: Options, observer: Observer) -> Findings:
    network = model.network
    if network.architecture.audio:
        return _of_recordings(model, data, options, observer)
    sheet = Sheet.read(data, options, observer)
    check_text(sheet.rows, options.audio)
    if network.cloze is not None and network.cloze.task.labels and not options.pattern:
        return _by_own_pattern(model, sheet, options, observer)
    if not (isinstance(network, Labeller) and network.kind == CLASSIFICATION):
        return _by_label_words(model, sheet, options, observer)
    if options.pattern or options.label_words or options.shots:
        raise ConfigError(
            f"Patterns, label words and shots are for a language model, but {model.source} has a head."
        )
    task, rows = network.task, sheet.rows
    texts = class_columns(task, rows, options.text)
    columns = label_columns(rows, options.label.or_else(task.label_columns, rows[0]), texts)
    labelling = Labelling(columns, task.problem, task.labels, options.label.key)
    targets = labelling.targets(rows)
    scored = sheet.labelled(targets)
    pairs = [[rows[index].text(column, options.text.key) for column in texts] for index in scored]
    encoded = encoded_for(model.tokenizer, pairs, network.seq_len, observer)
    findings = _findings(torch.cat(scores_of(network, encoded, observer)), targets, task, sheet, scored)
    return findings._replace(
        figures={**findings.figures, "truncated_rows": sum(r.truncated for r in encoded)}
    )


def _of_recordings(model: Model, data: str, options: Options, observer: Observer) -> Findings:
    if not isinstance(network := model.network, AudioClassifier):
        raise ModelError(f"{model.source} has no classifier's head. The probe task fits one.")
    if options.pattern or options.label_words or options.shots:
        raise ConfigError(f"Patterns, label words and shots are for text, but {model.source} reads audio.")
    task, sheet = network.task, Sheet.read(data, options, observer, audio=True)
    rows = sheet.rows
    columns = label_columns(rows, options.label.or_else(task.label_columns, rows[0]), sounding_columns(rows))
    targets = Labelling(columns, task.problem, task.labels, options.label.key).targets(rows)
    labelled = sheet.labelled(targets)
    found, faults = clips_in(network, [rows[index] for index in labelled], options.audio, observer)
    if faults:
        observer.warn(faults)
    clips = usable(found)
    scores = audio_scores(network, list(clips.values()), observer)
    return _findings(scores, targets, task, sheet, [labelled[at] for at in clips])


def _by_own_pattern(model: Model, sheet: Sheet, options: Options, observer: Observer) -> Findings:
    if options.shots or options.label_words:
        raise ConfigError(f"{model.source} has its own pattern and words. To try others, give --pattern too.")
    task = cloze_task(model.network, sheet.rows, options.text, options.choices)
    label = options.label.or_else([task.label_column], sheet.rows[0])
    questions = task.answered(sheet.rows, label_columns(sheet.rows, label, task.pattern.columns)[0])
    scored = sheet.labelled(targets := [question.answer for question in questions])
    scores = cloze_scores(model.network, model.tokenizer, task, [questions[at] for at in scored], observer)
    return _findings(torch.stack(scores), targets, Task(CLASSIFICATION, tuple(task.labels)), sheet, scored)


def _by_label_words(model: Model, sheet: Sheet, options: Options, observer: Observer) -> Findings:
    rows, given = sheet.rows, options.label_words
    if options.pattern:
        pattern = Pattern(options.pattern, "--pattern")
        if pattern.prompts:
            raise ConfigError("--pattern has a [PROMPT], whose vector only the cloze recipe can learn.")
    else:
        texts = text_columns(rows, options.text, usual_columns(rows, options.label, ["label"]))
        pattern = Pattern("".join(f"{{{column}}}\n" for column in texts) + "Answer:", "--pattern")
    columns = label_columns(rows, options.label, pattern.columns)[:1]
    names = [str(label) for label in given] if given else find_names(rows, columns, "single_label")[0]
    words = [word.strip() for word in (given.values() if given else names)]
    if len(set(words)) < max(2, len(words)) or not all(words):
        raise ConfigError("Give each label a word of its own, as in --label-words 0=terrible,1=great.")
    if not given and all(word.isdecimal() for word in words):
        observer.warn("the labels are numbers, which mean little to a model; see --label-words")
    labelling = Labelling(columns, "single_label", names, options.label.key)
    targets, shots = labelling.targets(rows), []
    for row, target in zip(sheet.shots, labelling.targets(sheet.shots), strict=True):
        if not isinstance(target, int):
            raise row.error("it was drawn as an example, but has no label")
        shots.append((row, words[target]))
    scored = sheet.labelled(targets)
    scores = word_scores(model, pattern, [rows[index] for index in scored], words, shots, observer)
    return _findings(scores, targets, Task(CLASSIFICATION, tuple(names)), sheet, scored)


def _findings(
    scores: Tensor, targets: Sequence[Target | None], task: Task, sheet: Sheet, scored: list[int]
) -> Findings:
    true = torch.from_numpy(
        target_array([targets[index] for index in scored], task.problem, len(task.labels))
    )
    tallies = class_tallies(scores, true, task.problem, confusion=True)
    figures = class_figures(tallies, task.problem)
    if task.problem == "regression":
        ranks = class_tallies(_ranks(scores[:, 0])[:, None], _ranks(true), task.problem, confusion=False)
        figures["spearman"] = class_figures(ranks, task.problem)["pearson"]
        figures |= with_error("mae", (scores[:, 0] - true).abs().tolist())
    else:
        chosen, wanted = marked(scores, true, task.problem)
        figures |= with_error("accuracy", (chosen == wanted).all(dim=1).tolist())
        figures |= resampled_error(
            "macro_f1", torch.stack([chosen & wanted, chosen, wanted], dim=2).numpy(), macro_f1
        )
    predictions = sheet.beside(scored, (class_answer(row, task) for row in scores))
    return Findings(figures | {"rows": len(scored)}, class_details(tallies, task.labels), predictions)


def _ranks(values: Tensor) -> Tensor:
    """Equal values share the mean of their ranks."""
    _, places, counts = np.unique(values.numpy(), return_inverse=True, return_counts=True)
    return torch.from_numpy((np.cumsum(counts) - (counts - 1) / 2)[places])
