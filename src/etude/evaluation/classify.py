"""The `classify` task, which scores a model against labelled rows.

A classifier or a regressor is scored by its head, a cloze model by its own pattern, and any other language
model by which label's word fits a pattern best.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from etude.data.audio.clips import detect_audio_columns
from etude.data.io.columns import find_columns, find_label_columns, find_text_columns
from etude.data.io.rows import Row
from etude.data.labelled.labels import (
    LabelEncoder,
    Target,
    find_label_names,
    to_target_array,
)
from etude.data.labelled.targets import refuse_summary_rows
from etude.errors import ConfigError, ModelError
from etude.evaluation.correlation import correlation, tally_correlations
from etude.evaluation.likelihood import count_cut_rows, encode_requests, log_likelihoods
from etude.evaluation.registry import EvalOptions
from etude.evaluation.result import BOOTSTRAP_DRAWS, EvalResult, mean_with_stderr
from etude.evaluation.rows import EvalRows
from etude.inference.model import Model
from etude.model.config import CLASSIFICATION, TaskConfig
from etude.model.heads import AudioClassifier, TaskNetwork
from etude.tasks.audio import audio_scores, find_clips
from etude.tasks.base import Answer, TableSample, check_text, encode_rows, run_head
from etude.tasks.classification import MAX_SCORES, class_answers, find_input_columns, threshold_logits
from etude.tasks.cloze import Pattern
from etude.tasks.cloze_scoring import adapt_cloze_task, blank_scores, cloze_scores
from etude.tasks.metrics import (
    class_details,
    class_metrics,
    class_tallies,
    macro_f1,
    to_label_masks,
)
from etude.utils.logging import logger

_Targets = Sequence[Target | None]  # of every row of a table


def evaluate_classify(model: Model, data: str, options: EvalOptions) -> EvalResult:
    """Run the `classify` task, in the way that suits the model."""
    network = model.network
    if network.architecture.audio:
        return _evaluate_audio(model, data, options)
    table = EvalRows.read(data, options)
    check_text(table.rows, options.audio)
    if network.cloze is not None and network.cloze.task.labels and not options.pattern:
        return _evaluate_cloze(model, table, options)
    if not (isinstance(network, TaskNetwork) and network.kind == CLASSIFICATION):
        return _evaluate_label_words(model, table, options)
    if options.pattern or options.shots:
        raise ConfigError(f"Patterns and shots are for a language model, but {model.source} has a head.")
    task, rows = network.task, table.rows
    texts = find_input_columns(task, rows, options.text)
    columns = find_label_columns(rows, options.label.with_default(task.label_columns, rows[0]), texts)
    if len(columns) == 1:
        refuse_summary_rows(rows, texts, columns[0], "Delete it")
    targets = _label_encoder(task, columns, options).targets(rows)
    scored = table.select_answered(targets)
    pairs = [[rows[index].text(column, options.text.key) for column in texts] for index in scored]
    encoded = encode_rows(model.tokenizer, pairs, network.seq_len)
    size = max(1, MAX_SCORES // len(task.labels))
    parts = (encoded[start : start + size] for start in range(0, len(encoded), size))
    scores = (run_head(network, part) for part in parts)
    result = _build_result(scores, targets, task, table, scored)
    return result.with_metrics({"truncated_rows": sum(row.truncated for row in encoded)})


def _evaluate_audio(model: Model, data: str, options: EvalOptions) -> EvalResult:
    network = model.network
    if not isinstance(network, AudioClassifier):
        raise ModelError(f"{model.source} has no classifier's head. The probe task fits one.")
    if options.pattern or options.shots:
        raise ConfigError(f"Patterns and shots are for text, but {model.source} reads audio.")
    task, table = network.task, EvalRows.read(data, options, audio=True)
    rows, label = table.rows, options.label.with_default(task.label_columns, table.rows[0])
    columns = find_label_columns(rows, label, detect_audio_columns(rows))
    targets = _label_encoder(task, columns, options).targets(rows)
    labelled = table.select_answered(targets)
    clips = find_clips(network, [rows[index] for index in labelled], options.audio)
    scores = audio_scores(network, list(clips.values()))
    return _build_result([scores], targets, task, table, [labelled[at] for at in clips])


def _evaluate_cloze(model: Model, table: EvalRows, options: EvalOptions) -> EvalResult:
    task = adapt_cloze_task(model.network, TableSample(table.rows, options.text, options.choices))
    aliases = _aliases(options)
    if options.shots or not set(aliases.values()) <= set(task.labels):
        raise ConfigError(f"{model.source} has its own pattern and words. To try others, give --pattern too.")
    label = options.label.with_default([task.label_column], table.rows[0])
    column = find_label_columns(table.rows, label, task.pattern.columns)[0]
    questions = task.read_answers(table.rows, column, key=label.key, aliases=aliases)
    targets = [question.answer for question in questions]
    scored = table.select_answered(targets)
    scores = cloze_scores(model.network, model.tokenizer, task, [questions[at] for at in scored])
    classes = TaskConfig(CLASSIFICATION, tuple(task.labels))
    return _build_result([torch.stack(scores)], targets, classes, table, scored)


def _evaluate_label_words(model: Model, table: EvalRows, options: EvalOptions) -> EvalResult:
    rows, given = table.rows, options.label_words
    if options.pattern:
        pattern = Pattern(options.pattern, "--pattern")
        if pattern.prompts:
            raise ConfigError("--pattern has a [PROMPT], whose vector only the cloze recipe can learn.")
    else:
        texts = find_text_columns(rows, options.text, find_columns(rows, options.label, ["label"]))
        pattern = Pattern("".join(f"{{{column}}}\n" for column in texts) + "Answer:", "--pattern")
    columns = find_label_columns(rows, options.label, pattern.columns)[:1]
    refuse_summary_rows(rows, pattern.columns, columns[0], "Delete it")
    names = [str(label) for label in given] if given else find_label_names(rows, columns, "single_label")[0]
    words = [word.strip() for word in (given.values() if given else names)]
    if len(set(words)) < max(2, len(words)) or not all(words):
        raise ConfigError("Give each label a word of its own, as in --label-words 0=terrible,1=great.")
    if not given and all(word.isdecimal() for word in words):
        logger.warning("the labels are numbers, which mean little to a model; see --label-words")
    encoder = LabelEncoder(columns, "single_label", names, options.label.key, numbered=bool(given))
    targets, examples = encoder.targets(rows), ""
    for row, target in zip(table.shots, encoder.targets(table.shots), strict=True):
        if not isinstance(target, int):
            raise row.error("it was drawn as an example, but has no label")
        examples += words[target].join(pattern.split_at_blank(row)) + "\n\n"
    scored = table.select_answered(targets)
    scores, cut = _score_words(model, pattern, [rows[index] for index in scored], words, examples)
    result = _build_result([scores], targets, TaskConfig(CLASSIFICATION, tuple(names)), table, scored)
    return result.with_metrics(cut)


def _score_words(
    model: Model, pattern: Pattern, rows: Sequence[Row], words: Sequence[str], examples: str
) -> tuple[Tensor, dict[str, float]]:
    """Return [rows, words] of log-likelihoods, and `cut_rows` if some rows were too long for the model."""

    if model.network.kind == "causal":
        halves = map(pattern.split_at_blank, rows)
        groups = [
            encode_requests(model.tokenizer, examples + head, [w + tail for w in words])
            for head, tail in halves
        ]
        scores = log_likelihoods(model, groups)
        sums = [[score.log_likelihood for score in row] for row in scores]
        return torch.tensor(sums, dtype=torch.float64), count_cut_rows(model, scores)
    network = model.language_model if model.marks else model.masked_model
    context = network.architecture.context
    blanks = [pattern.encode(model.tokenizer, pattern.fields(row), words, examples) for row in rows]
    for row, blank in zip(rows, blanks, strict=True):
        if blank.length + sum(map(len, model.tokenizer.affixes)) > context:
            raise row.error(f"with its pattern it is over the model's {context} tokens")
    # A masked model predicts a word's tokens apart, so their sum is no likelihood, and the mean is used.
    length_penalty = 0.0 if model.marks else 1.0
    return torch.stack(blank_scores(network, model.tokenizer, blanks, length_penalty)), {}


def _label_encoder(task: TaskConfig, columns: Sequence[str], options: EvalOptions) -> LabelEncoder:
    """Return the encoder for a head, for which --label-words maps the file's labels to the model's."""
    aliases = _aliases(options)
    return LabelEncoder(columns, task.problem, task.labels, options.label.key, task.numbered, aliases)


def _aliases(options: EvalOptions) -> dict[str, str]:
    return {str(label): name.strip() for label, name in (options.label_words or {}).items()}


def _build_result(
    parts: Iterable[Tensor], targets: _Targets, task: TaskConfig, table: EvalRows, scored: list[int]
) -> EvalResult:
    """Compute the metrics from the scores of the `scored` rows, in `parts` that are held one at a time."""
    if task.problem == "regression":
        return _regression_result(torch.cat(list(parts)), targets, task, table, scored)
    tallies, answers, exact, cells = dict[str, Tensor](), list[Answer](), list[bool](), list[Tensor]()
    thresholds = threshold_logits(task)
    for scores in parts:
        own = [targets[index] for index in scored[len(answers) : len(answers) + len(scores)]]
        true = torch.from_numpy(to_target_array(own, task.problem, len(task.labels)))
        for name, tally in class_tallies(scores, true, task.problem, True, thresholds).items():
            tallies[name] = tallies[name] + tally if name in tallies else tally
        predicted, actual = to_label_masks(scores, true, task.problem, thresholds)
        exact += (predicted == actual).all(dim=1).tolist()
        counted = torch.stack([predicted & actual, predicted, actual], dim=2).flatten(1).nonzero()
        cells.append(counted + torch.tensor([len(answers), 0]))
        answers += class_answers(scores, task)
    metrics = class_metrics(tallies, task.problem) | mean_with_stderr("accuracy", exact)
    metrics |= _macro_f1_stderr(torch.cat(cells), len(scored), len(task.labels))
    details = class_details(tallies, task.labels, task.thresholds)
    return EvalResult(metrics | {"rows": len(scored)}, details, table.merge_answers(scored, answers))


def _macro_f1_stderr(cells: Tensor, rows: int, labels: int) -> dict[str, float]:
    """Bootstrap macro F1 from sparse `cells`: each a row, and an index into flattened [labels, 3] counts."""
    if rows < 2:
        return {}
    random, (owners, indices), values = np.random.default_rng(0), cells.numpy().T, []
    for _ in range(BOOTSTRAP_DRAWS):
        copies = np.bincount(random.integers(rows, size=rows), minlength=rows)
        values.append(macro_f1(np.bincount(indices, copies[owners], 3 * labels).reshape(labels, 3)))
    return {"macro_f1_stderr": float(np.std(values, ddof=1))}


def _regression_result(
    scores: Tensor, targets: _Targets, task: TaskConfig, table: EvalRows, scored: list[int]
) -> EvalResult:
    true = torch.from_numpy(to_target_array([targets[index] for index in scored], task.problem, 1))
    metrics = class_metrics(class_tallies(scores, true, task.problem, held_out=True), task.problem)
    metrics["spearman"] = correlation(
        tally_correlations(scores[:, 0].numpy(), true.numpy())["spearman"].sum(0)
    )
    metrics |= mean_with_stderr("mae", (scores[:, 0] - true).abs().tolist())
    predictions = table.merge_answers(scored, class_answers(scores, task))
    return EvalResult(metrics | {"rows": len(scored)}, {}, predictions)
