"""`etude eval`: a model's metrics on a task."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from etude.assembly.python_data import DataCopies
from etude.config.schema import DataConfig, SourceConfig
from etude.data.io.rows import logging_remarks
from etude.data.io.sources import list_files
from etude.data.io.writers import check_output, write_table
from etude.errors import ConfigError
from etude.evaluation.registry import EVAL_TASKS, EvalOptions
from etude.evaluation.result import EvalResult
from etude.evaluation.rows import count_unknown_inputs
from etude.inference.model import Model
from etude.workflows.multiprocess import open_parallel_model


def evaluate(
    name: str,
    task: str,
    data: str,
    options: EvalOptions,
    output: Path | None,
    tensor: int,
    quantize: str | None,
    precision: str,
) -> dict[str, Any]:
    """Load a model over `tensor` ranks and return its metrics on a task. Predictions go to `output`."""
    options.check(task)
    if output and not EVAL_TASKS[task].predicts:
        raise ConfigError(f"The {task} task has no predictions to write. `etude predict` fills masks.")
    if output:
        check_output(output)
    list_files(SourceConfig(path=data or ".").path, "DATA")  # before a model takes minutes to download
    with open_parallel_model(name, tensor, quantize, precision, headless=EVAL_TASKS[task].headless) as shared:
        agreed = shared.broadcast_call("eval", task=task, data=data, options=asdict(options))
        result = score(shared.model, **agreed)
    if output and shared.context.is_rank_zero:
        write_table(output, result.predictions)
    return {**result.metrics, **result.details}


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
    run, chosen = EVAL_TASKS[task].load(), EvalOptions(**options)
    if EVAL_TASKS[task].counts_unknown:
        return run(model, data, chosen)
    with logging_remarks(), count_unknown_inputs(model) as unknown:
        result = run(model, data, chosen)
    return result.with_metrics(unknown)
