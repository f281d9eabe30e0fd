"""The verbs, for Python. Each imports what it needs when it is called.

Where a verb takes data, it takes a path or the data itself: texts, rows, a data frame or a `Dataset`.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from etude.config.arguments import Columns, PathLike, describe_value, parse_options, validate_arguments
from etude.distributed.environment import is_rank_zero
from etude.errors import ConfigError, EtudeError
from etude.utils.files import expand_user
from etude.utils.logging import (
    MessageHandler,
    add_rewording,
    command_scope,
    log_to,
    progress_to,
    reword,
    silenced,
)
from etude.utils.metric_logger import MetricLogger

if TYPE_CHECKING:
    from etude.config.recipes import Recipe
    from etude.inference.model import Model
    from etude.reporting.terminal import Terminal
    from etude.workflows.plan import Plan
    from etude.workflows.result import RunResult


@validate_arguments
def train(
    recipe: PathLike = "gpt", *, overwrite: bool = False, quiet: bool = False, **settings: Any
) -> "RunResult":
    """Start the run that these settings describe, or continue it.

    Settings are given by section: `train("gpt", data={"train": "my.txt"}, seed=1)`. A signal pauses
    the run, which the result reports; one that comes before there is a run raises `PausedEarly`.
    """
    from etude.training.signals import Signals

    with (
        Signals() as signals,
        display_for(quiet) as display,
        _recipe(recipe, settings, signals.raise_if_received) as parsed,
    ):
        from etude.training.callbacks import find_callback_objects
        from etude.workflows.train import train

        return train(parsed, overwrite, display, signals, find_callback_objects(settings.get("callbacks")))


@validate_arguments
def plan(
    recipe: PathLike = "gpt", *, overwrite: bool = False, quiet: bool = False, **settings: Any
) -> "Plan":
    """What `train` would do with these settings, and what it would cost. Printed, it is `etude plan`.

    The options of `etude plan` go in a section of their own: `machine={"memory": "80GB", "devices": 8}`.
    """
    machine = settings.pop("machine", None) or {}
    if not isinstance(machine, Mapping):
        raise ConfigError(f"machine should be a mapping, not {describe_value(machine)}.")
    with display_for(quiet), _recipe(recipe, settings) as parsed:
        from etude.workflows.plan import plan

        return plan(parsed, machine, overwrite)


@validate_arguments
def report(*runs: PathLike, output: PathLike | None = None, quiet: bool = False) -> Path:
    """Write one run's page, or a comparison of several; with none, of all in `runs/`. Gives its path."""
    from etude.workflows.report import report

    with display_for(quiet):
        return report(list(map(expand_user, runs)), output_path(output))


@validate_arguments
def prepare(recipe: PathLike = "gpt", *, quiet: bool = False, **settings: Any) -> dict[str, Any]:
    """Tokenize the data as `train` would. Gives each split's tokens and token stores, or rows, by source."""
    with display_for(quiet), _recipe(recipe, settings) as parsed:
        from etude.workflows.prepare import prepare

        return prepare(parsed)


@validate_arguments
def load(model: PathLike, *, device: str = "auto", quiet: bool = False) -> "Model":
    """Load a run folder, a checkpoint, a Hugging Face folder or a hub name."""
    from etude.assembly.load_model import load_model
    from etude.config.settings import build_config

    device = build_config({"train.device": device}).train.device
    with display_for(quiet):
        loaded = load_model(os.fspath(model), device)
    return loaded if quiet else replace(loaded, log_scope=_printing_warnings)


def _printing_warnings() -> AbstractContextManager[None]:
    """A loaded model's methods are called again and again, so they show warnings but no progress."""

    def show(message: str) -> None:
        with _terminal(quiet=False) as terminal:
            if terminal:
                terminal.warn(message)

    return command_scope(MessageHandler(show))


@validate_arguments
def generate(
    model: PathLike, prompt: Any = "", *, tensor: int = 1, quiet: bool = False, **options: Any
) -> Any:
    """As `load(model).generate(prompt, **options)`, with the model split over `tensor` processes."""
    from etude.inference.generate import Prompts
    from etude.inference.sampling import Sampling
    from etude.workflows.generate import open_generator

    sampling, prompts = parse_options(Sampling, options, generate), Prompts.of(prompt)
    with display_for(quiet), open_generator(os.fspath(model), sampling, tensor) as writer:
        return prompts.answered_by([result["text"] for result in writer.results(prompts.each)])


@validate_arguments
def eval(
    model: PathLike,
    task: str,
    data: Any,
    *,
    output: PathLike | None = None,
    tensor: int = 1,
    quiet: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """A model's figures on `data`. The options are those of `etude eval`, with `label_words` a mapping."""
    from etude.evaluation.options import EvalOptions
    from etude.workflows.evaluate import evaluate, inputs_as_files

    tables = {name: options.pop(name, None) for name in ("shots_from", "fit_on")}
    chosen = parse_options(EvalOptions, options, eval)
    chosen = replace(chosen, encoding=encoding_named(chosen.encoding))
    with display_for(quiet), inputs_as_files(data, chosen, tables) as (path, chosen):
        return evaluate(os.fspath(model), task, path, chosen, output_path(output), tensor)


@validate_arguments
def predict(
    model: PathLike,
    file: Any,
    *,
    output: PathLike | None = None,
    text_column: Columns = None,
    choice_column: Columns = None,
    audio_column: str | None = None,
    encoding: str | None = None,
    quiet: bool = False,
) -> list[dict[str, Any]]:
    """Each row of `file`, in order, with its `prediction`. They are also written to `output`, if given."""
    from etude.data.io.columns import ColumnChoice, choose_input_column
    from etude.workflows.predict import predict

    text, choices = (
        choose_input_column(text_column, audio_column),
        ColumnChoice(choice_column, "--choice-column"),
    )
    results: list[dict[str, Any]] = []
    with display_for(quiet):
        predict(
            os.fspath(model),
            file,
            output_path(output),
            text,
            choices,
            encoding_named(encoding),
            results.append,
        )
    return results


@validate_arguments
def embed(
    model: PathLike,
    file: Any,
    *,
    output: PathLike | None = None,
    text_column: Columns = None,
    audio_column: str | None = None,
    pooling: str | None = None,
    encoding: str | None = None,
    quiet: bool = False,
    **options: Any,
) -> Any:
    """An array with a vector for each row of `file`; or with `pooling="none"`, an array for each row.

    A sentence-transformers model gives its own vector, unless `pooling` or `layer` asks for another.
    The options are `layer`, `normalize` and `context`, as for `etude embed`.
    """
    from etude.data.io.columns import choose_input_column
    from etude.inference.embed import EmbedOptions
    from etude.workflows.embed import embed_file

    asked = choose_input_column(text_column, audio_column)
    embedding = parse_options(EmbedOptions, {"pooling": pooling, **options}, embed)
    vectors: list[Any] = []
    with display_for(quiet):
        embed_file(
            os.fspath(model),
            file,
            output_path(output),
            asked,
            embedding,
            encoding_named(encoding),
            vectors.append,
        )
    return embedding.stacked(vectors)


@validate_arguments
def export(
    model: PathLike,
    destination: PathLike,
    *,
    format: str = "hf",
    dtype: str | None = None,
    shape: str | None = None,
    quiet: bool = False,
) -> Path:
    """Write a model and its tokenizer to a new folder, which `transformers` loads; or with `format`, a LoRA
    run's adapter for `peft` or an encoder for `onnx`.

    `dtype` is by default that of the model's own weights, or of the base that it was trained from.
    A `shape` names a sub-model, as in `layers=3,hidden=128`.
    """
    from etude.workflows.export import export

    with display_for(quiet):
        return export(os.fspath(model), os.fspath(destination), format, dtype, shape)


@validate_arguments
def search(
    run: PathLike,
    *,
    task: Any = None,
    fine_tuning: Mapping[str, Any] | None = None,
    quiet: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """A supernet's best sub-model within a budget. The options are those of `etude search`.

    `fine_tuning` has settings for scoring on `task`, by section or by dotted key.
    """
    from etude.assembly.python_data import settings_with_files
    from etude.config.settings import flatten
    from etude.utils.urls import strip_all_credentials
    from etude.workflows.search import SearchOptions
    from etude.workflows.search import search as search_in

    asked = parse_options(SearchOptions, options, search)
    task = os.fspath(task) if isinstance(task, os.PathLike) else task
    unset = task is None or (isinstance(task, str) and not task)
    given = flatten(fine_tuning or {}) | ({} if unset else {"data.train": task})
    if given and "data.train" not in given:
        raise ConfigError(f"{next(iter(given))} is for fine-tuning on a table. Name one with --task.")
    with display_for(quiet), settings_with_files("classify", given) as settings:
        return search_in(Path(run), asked, strip_all_credentials(settings))


@validate_arguments
def recipes(name: PathLike | None = None) -> str:
    """The list of the built-in recipes, or one recipe as YAML with every key explained."""
    from etude.config.recipes import built_in_recipes
    from etude.workflows.recipes import explain_recipe

    if name is not None:
        return explain_recipe(os.fspath(name))
    return "".join(f"{recipe:12}{summary}\n" for recipe, summary in built_in_recipes().items())


def encoding_named(name: str | None) -> str | None:
    """Checked, and spelled, as `data.encoding` is."""
    from etude.config.settings import build_config

    return build_config({"data.encoding": name}).data.encoding


def output_path(given: PathLike | None) -> Path | None:
    from etude.utils.urls import is_url, strip_credentials

    if given and is_url(place := os.fspath(given)):
        raise ConfigError(
            f"Cannot write to {strip_credentials(place)}: the output has to be a file on this machine."
        )
    return expand_user(given) if given else None


@contextmanager
def _recipe(
    name: PathLike, given: Mapping[str, Any], check_cancelled: Callable[[], None] = lambda: None
) -> Iterator["Recipe"]:
    from etude.assembly.python_data import settings_with_files
    from etude.config.recipes import read_recipe

    with settings_with_files(os.fspath(name), given, check_cancelled) as settings:
        yield read_recipe(os.fspath(name), settings)


@contextmanager
def display_for(quiet: bool) -> Iterator[MetricLogger]:
    """Show one command's notes, warnings and progress. Yields the logger that shows a run's metrics."""
    from etude.data.io.downloads import download_scope, restore_urls
    from etude.data.io.rows import logging_remarks

    with ExitStack() as stack:
        stack.enter_context(command_scope())
        stack.enter_context(silenced(not is_rank_zero()))
        if terminal := stack.enter_context(_terminal(quiet)):
            stack.enter_context(log_to(terminal.handler))
            stack.enter_context(progress_to(terminal.show_progress))
        add_rewording(restore_urls)
        try:
            with download_scope(), logging_remarks():
                yield terminal or MetricLogger()
        except EtudeError as error:
            error.args = (reword(str(error)),)
            raise


def _terminal(quiet: bool) -> AbstractContextManager["Terminal | None"]:
    from etude.utils.rng import preserve_global_random

    with preserve_global_random():  # importing rich draws from it
        from etude.reporting.terminal import Terminal

    return closing(Terminal()) if is_rank_zero() and not quiet else nullcontext()
