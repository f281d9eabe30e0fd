"""`etude eval`: a model's metrics on a task."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from etude.assembly.python_data import DataCopies
from etude.config.schema import DataConfig, SourceConfig
from etude.config.settings import build_config
from etude.data.io.rows import logging_remarks
from etude.data.io.sources import list_files
from etude.data.io.text_files import open_text
from etude.data.io.writers import check_output, write_table
from etude.data.text.corpus import TextDatasetBuilder
from etude.data.text.token_store import TokenView
from etude.errors import ConfigError
from etude.evaluation.bias import read_crows_pairs, read_seat_tests, score_crows, score_seat
from etude.evaluation.choice import choice
from etude.evaluation.classify import classify, tag
from etude.evaluation.options import EvalOptions, EvalResult
from etude.evaluation.perplexity import lambada, score_masked, score_perplexity, wikitext_perplexity
from etude.evaluation.probe import probe
from etude.evaluation.rows import count_unknown_inputs, find_eval_files
from etude.inference.model import Model
from etude.workflows.multiprocess import open_parallel_model

_ROW_SCORERS = {"lambada": lambada, "choice": choice, "classify": classify, "tag": tag, "probe": probe}


def evaluate(
    name: str, task: str, data: str, options: EvalOptions, output: Path | None, tensor: int
) -> dict[str, Any]:
    """Load a model over `tensor` ranks and return its metrics on a task. Predictions go to `output`."""
    options.check(task)
    if output and task == "masked":
        raise ConfigError("The masked task has no predictions to write. `etude predict` fills masks.")
    if output:
        check_output(output)
    list_files(SourceConfig(path=data or ".").path, "DATA")  # before a model takes minutes to download
    with open_parallel_model(name, tensor, headless=task in ("seat", "probe")) as shared:
        agreed = shared.broadcast_call("eval", task=task, data=data, options=asdict(options))
        findings = score(shared.model, **agreed)
    if output and shared.context.is_rank_zero:
        write_table(output, findings.predictions)
    return {**findings.figures, **findings.details}


@contextmanager
def inputs_as_files(
    data: Any, options: EvalOptions, tables: Mapping[str, Any]
) -> Iterator[tuple[str, EvalOptions]]:
    """Yield `data`, and the options with these `tables`, as paths, which other ranks can read too."""
    column = next(iter(options.text.names), None)
    with DataCopies(DataConfig(text_column=column)) as copies:
        paths: Any = {name: copies.one(table, name) for name, table in tables.items() if table is not None}
        yield copies.one(data, "data"), replace(options, **paths)


def score(model: Model, task: str, data: str, options: dict[str, Any]) -> EvalResult:
    """Score a loaded model on a task. Every rank calls this, so its other arguments are JSON values."""
    chosen = EvalOptions(**options)
    if task not in ("perplexity", "masked"):  # which count the unknown tokens of their text themselves
        with logging_remarks(), count_unknown_inputs(model) as unknown:
            findings = _score_rows(model, task, data, chosen)
        return findings._replace(figures={**findings.figures, **unknown})
    if chosen.wikitext:
        return wikitext_perplexity(model, _read_text(data, chosen), chosen.context, chosen.stride)
    text = _read_tokens(model, data, chosen)
    if task == "masked":
        return EvalResult(score_masked(model, text, chosen.context))
    return score_perplexity(model, text, chosen.context, chosen.stride)


def _score_rows(model: Model, task: str, data: str, options: EvalOptions) -> EvalResult:
    if task == "seat":
        return score_seat(model, read_seat_tests(data, "DATA", options.encoding)[: options.limit])
    if task == "crows":
        return score_crows(model, read_crows_pairs(data, "DATA", options.encoding)[: options.limit])
    return _ROW_SCORERS[task](model, data, options)


def _read_tokens(model: Model, data: str, options: EvalOptions) -> TokenView:
    column = options.text.names[0] if len(options.text.names) == 1 else options.text.names or None
    config = build_config(
        {"data.train": data, "data.valid": 0, "data.text_column": column, "data.encoding": options.encoding}
    )
    views = TextDatasetBuilder(config.data, "DATA").tokenize(model.tokenizer).train.values()
    text = TokenView(stretch for view in views for stretch in view.slices)
    if options.limit is None:
        return text
    return TokenView(text.part(0, int(text.document_lengths()[: options.limit].sum())))


def _read_text(data: str, options: EvalOptions) -> str:
    lines: list[str] = []
    for path in find_eval_files(data, "DATA", options.encoding):
        with open_text(path, options.encoding) as file:
            lines += file
    return "".join(lines[: options.limit])
