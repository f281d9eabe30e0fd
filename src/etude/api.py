"""The commands as Python functions. Each imports what it needs when it is called.

Where one takes data, it takes a path or the data itself: texts, rows, a data frame or a `Dataset`.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from etude.config.arguments import (
    Columns,
    PathLike,
    describe_value,
    parse_options,
    to_output_path,
    validate_arguments,
)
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
from etude.utils.metrics import MetricLogger

if TYPE_CHECKING:
    from etude.config.recipes import Recipe
    from etude.inference.model import Model
    from etude.planning.result import Plan
    from etude.reporting.terminal import Terminal
    from etude.workflows.doctor import Checkup
    from etude.workflows.sweep.command import SweepResult
    from etude.workflows.train import RunResult


@validate_arguments
def train(
    recipe: PathLike = "gpt", *, overwrite: bool = False, quiet: bool = False, **settings: Any
) -> "RunResult":
    """Start the run that these settings describe, or resume it.

    Settings are given by section: `train("gpt", data={"train": "my.txt"}, seed=1)`. A signal pauses the run,
    which the result reports; one that comes before there is a run raises `PausedEarly`.
    """
    from etude.distributed.environment import Signals

    with (
        Signals() as signals,
        open_display(quiet) as display,
        _open_recipe(recipe, settings, signals.raise_if_received) as parsed,
    ):
        from etude.training.callbacks import find_callback_objects
        from etude.workflows.train import TrainOptions, train

        callbacks = find_callback_objects(settings.get("callbacks"))
        return train(parsed, TrainOptions(signals, display, overwrite, callbacks))


@validate_arguments
def sweep(
    recipe: PathLike,
    *,
    over: Mapping[str, Any],
    trials: int | None = None,
    jobs: int | None = None,
    prune: bool = True,
    overwrite: bool = False,
    quiet: bool = False,
    **settings: Any,
) -> "SweepResult":
    """Try several settings as ordinary runs, and name the best by validation. The same call continues it.

    `over` gives each key a list of values or a range: `{"optim.lr": "log(1e-5,1e-3)", "seed": [0, 1]}`. The
    other settings are as for `train`.
    """
    from etude.distributed.environment import Signals

    with (
        Signals() as signals,
        open_display(quiet),
        _open_recipe(recipe, settings, signals.raise_if_received) as parsed,
    ):
        from etude.workflows.sweep.command import SweepOptions, sweep
        from etude.workflows.train import TrainOptions

        return sweep(
            parsed, SweepOptions(over, trials, jobs, prune), TrainOptions(signals, overwrite=overwrite)
        )


@validate_arguments
def plan(
    recipe: PathLike = "gpt",
    *,
    overwrite: bool = False,
    corpus_size: str | int | Mapping[str, str | int] | None = None,
    quiet: bool = False,
    **settings: Any,
) -> "Plan":
    """Return what `train` would do with these settings, and at what cost. It prints as `etude plan` does.

    The options of `etude plan` go in a section of their own: `machine={"memory": "80GB", "devices": 8}`.
    With a `corpus_size` such as "500GB", or one for each source's name, `data.train` is a sample of that.
    """
    machine = settings.pop("machine", None) or {}
    if not isinstance(machine, Mapping):
        raise ConfigError(f"machine should be a mapping, not {describe_value(machine)}.")
    with open_display(quiet), _open_recipe(recipe, settings) as parsed:
        from etude.workflows.plan import plan

        return plan(parsed, machine, overwrite, corpus_size)


@validate_arguments
def report(*runs: PathLike, output: PathLike | None = None, quiet: bool = False) -> Path:
    """Write a run's report, or compare several (by default all in `runs/`), and return the page's path."""
    from etude.workflows.report import report

    with open_display(quiet):
        return report(list(map(expand_user, runs)), to_output_path(output))


@validate_arguments
def prepare(recipe: PathLike = "gpt", *, quiet: bool = False, **settings: Any) -> dict[str, Any]:
    """Tokenize the data as `train` would. Return each split's tokens and stores, or rows, by source."""
    with open_display(quiet), _open_recipe(recipe, settings) as parsed:
        from etude.workflows.prepare import prepare

        return prepare(parsed)


@validate_arguments
def load(
    model: PathLike,
    *,
    device: str = "auto",
    quantize: str | None = None,
    precision: str = "auto",
    quiet: bool = False,
) -> "Model":
    """Load a run folder, a checkpoint, a Hugging Face folder or a hub name.

    With `quantize="nf4"`, here and wherever a model is run, its blocks' matrices take 4 bits a value.
    `precision` is `fp32`, `bf16` or `fp16`. `auto` is 16 bits on CUDA, and fp32 elsewhere.
    """
    from etude.assembly.load_model import load_model
    from etude.config.settings import build_config

    device = build_config({"train.device": device}).train.device
    with open_display(quiet):
        loaded = load_model(os.fspath(model), device, quantize=quantize, precision=precision)
    return loaded if quiet else replace(loaded, log_scope=_printing_warnings)


@validate_arguments
def generate(
    model: PathLike,
    prompt: Any = "",
    *,
    output: PathLike | None = None,
    text_column: Columns = None,
    tensor: int = 1,
    quantize: str | None = None,
    precision: str = "auto",
    quiet: bool = False,
    **options: Any,
) -> Any:
    """Return what `load(model).generate(prompt, **options)` would, over `tensor` ranks.

    An `output` table gets each prompt's own columns with its `prediction`.
    """
    from etude.data.chat.given_prompts import Prompts
    from etude.data.io.columns import ColumnChoice
    from etude.data.io.writers import check_output
    from etude.inference.generate import Sampling
    from etude.workflows.generate import answer_prompts_with, open_generator, write_answers

    sampling, path = parse_options(Sampling, options, generate), to_output_path(output)
    with open_display(quiet):
        prompts = Prompts.of(prompt, ColumnChoice(text_column, "text_column"))
        if path:
            check_output(path)
        with open_generator(os.fspath(model), sampling, tensor, quantize, precision) as generator:
            answered = list(answer_prompts_with(generator, prompts))
        if path:
            write_answers(path, answered, len(answered))
    return prompts.to_result([each.result["text"] if each.result else None for each in answered])


@validate_arguments
def eval(
    model: PathLike,
    task: str,
    data: Any,
    *,
    output: PathLike | None = None,
    processes: int | None = None,
    tensor: int = 1,
    quantize: str | None = None,
    precision: str = "auto",
    quiet: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Return a model's metrics on `data`. Options are as for `etude eval`; `label_words` is a mapping.

    Here and in `predict` and `embed`, `processes` ranks divide the rows. Under torchrun that is all of its
    ranks, which must each make the same call, unless `processes` is 1.
    """
    from etude.config.settings import parse_encoding
    from etude.evaluation.registry import EvalOptions
    from etude.workflows.evaluate import evaluate, inputs_as_files
    from etude.workflows.multiprocess import ModelOptions

    tables = {name: options.pop(name, None) for name in ("shots_from", "fit_on")}
    chosen = parse_options(EvalOptions, options, eval)
    chosen = replace(chosen, encoding=parse_encoding(chosen.encoding))
    running = ModelOptions(processes, tensor, quantize, precision)
    with open_display(quiet), inputs_as_files(data, chosen, tables) as (path, chosen):
        return evaluate(os.fspath(model), task, path, chosen, to_output_path(output), running)


@validate_arguments
def predict(
    model: PathLike,
    file: Any,
    *,
    output: PathLike | None = None,
    text_column: Columns = None,
    choice_column: Columns = None,
    audio_column: str | None = None,
    language: str | None = None,
    encoding: str | None = None,
    processes: int | None = None,
    tensor: int = 1,
    quantize: str | None = None,
    precision: str = "auto",
    quiet: bool = False,
) -> list[dict[str, Any]]:
    """Return each row of `file`, in order, with its `prediction`, and write them to `output` if given."""
    from etude.workflows.multiprocess import ModelOptions
    from etude.workflows.predict import predict

    running = ModelOptions(processes, tensor, quantize, precision)
    results: list[dict[str, Any]] = []
    with open_display(quiet):
        name, path = os.fspath(model), to_output_path(output)
        columns = text_column, choice_column, audio_column
        predict(name, file, path, *columns, language, encoding, running, results.append)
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
    processes: int | None = None,
    tensor: int = 1,
    quantize: str | None = None,
    precision: str = "auto",
    quiet: bool = False,
    **options: Any,
) -> Any:
    """Return an array with a vector for each row of `file`, or with `pooling="none"` an array for each row.

    A sentence-transformers model gives its own vector, unless `pooling` or `layer` asks for another. The
    options are `layer`, `normalize`, `context`, `prompt` and `dimensions`, as for `etude embed`.
    """
    from etude.inference.embed import EmbedOptions
    from etude.workflows.embed import embed_file
    from etude.workflows.multiprocess import ModelOptions

    running = ModelOptions(processes, tensor, quantize, precision)
    embedding = parse_options(EmbedOptions, {"pooling": pooling, **options}, embed)
    vectors: list[Any] = []
    with open_display(quiet):
        name, path = os.fspath(model), to_output_path(output)
        embed_file(name, file, path, text_column, audio_column, embedding, encoding, running, vectors.append)
    return embedding.stack(vectors)


@validate_arguments
def export(
    model: PathLike,
    destination: PathLike,
    *,
    format: str = "hf",
    dtype: str | None = None,
    shape: str | None = None,
    public: bool = False,
    quiet: bool = False,
) -> Path | str:
    """Write a model and its tokenizer to a new folder, which `transformers` loads, and return its path.

    `format` may ask instead for a LoRA run's adapter (`peft`), an encoder's graph (`onnx`) or a file for
    llama.cpp and Ollama (`gguf`). `dtype` is by default that of the model's own weights, or of the base that
    it was trained from. A `shape` names a sub-model, as in `layers=3,hidden=128`. A destination such as
    `hf://OWNER/NAME` is a repository on the hub, private unless `public`, and its URL is returned.
    """
    from etude.workflows.export import export
    from etude.workflows.upload import is_hub_url, upload

    name, destination = os.fspath(model), os.fspath(destination)
    with open_display(quiet):
        if is_hub_url(destination):
            return upload(name, destination, format, dtype, shape, public)
        if public:
            raise ConfigError("--public is for an upload, whose destination is hf://OWNER/NAME.")
        return export(name, destination, format, dtype, shape)


@validate_arguments
def doctor(*, quiet: bool = False) -> "Checkup":
    """Check this machine's devices and kernels against plain references. It prints as `etude doctor` does."""
    from etude.workflows.doctor import doctor

    with open_display(quiet):
        return doctor()


@validate_arguments
def search(
    run: PathLike,
    *,
    task: Any = None,
    fine_tuning: Mapping[str, Any] | None = None,
    quiet: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Find a supernet's best sub-model within a budget. The options are those of `etude search`.

    `fine_tuning` has settings for scoring on `task`, by section or by dotted key.
    """
    from etude.assembly.python_data import settings_with_files
    from etude.config.settings import flatten
    from etude.utils.urls import strip_all_credentials
    from etude.workflows.search import SearchOptions
    from etude.workflows.search import search as run_search

    chosen = parse_options(SearchOptions, options, search)
    task = os.fspath(task) if isinstance(task, os.PathLike) else task
    unset = task is None or (isinstance(task, str) and not task)
    given = flatten(fine_tuning or {}) | ({} if unset else {"data.train": task})
    if given and "data.train" not in given:
        raise ConfigError(f"{next(iter(given))} is for fine-tuning on a table. Name one with --task.")
    with open_display(quiet), settings_with_files("classify", given) as settings:
        return run_search(Path(run), chosen, strip_all_credentials(settings))


@validate_arguments
def recipes(name: PathLike | None = None) -> str:
    """Return the list of the built-in recipes, or one recipe as YAML with every key explained."""
    from etude.config.recipes import built_in_recipes
    from etude.workflows.recipes import explain_recipe

    if name is not None:
        return explain_recipe(os.fspath(name))
    return "".join(f"{recipe:12}{summary}\n" for recipe, summary in built_in_recipes().items())


@contextmanager
def open_display(quiet: bool) -> Iterator[MetricLogger]:
    """Show one command's notes, warnings and progress. Yields the logger that shows a run's metrics."""
    from etude.data.io.downloads import download_scope, restore_urls
    from etude.data.io.rows import logging_remarks
    from etude.hf.download import restore_model_names

    with ExitStack() as stack:
        stack.enter_context(command_scope())
        stack.enter_context(silenced(not is_rank_zero()))
        if terminal := stack.enter_context(_open_terminal(quiet)):
            stack.enter_context(log_to(terminal.handler))
            stack.enter_context(progress_to(terminal.show_progress))
        add_rewording(restore_urls)
        add_rewording(restore_model_names)
        try:
            with download_scope(), logging_remarks():
                yield terminal or MetricLogger()
        except EtudeError as error:
            error.args = (reword(str(error)),)
            raise


@contextmanager
def _open_recipe(
    name: PathLike, given: Mapping[str, Any], check_cancelled: Callable[[], None] = lambda: None
) -> Iterator["Recipe"]:
    from etude.assembly.python_data import settings_with_files
    from etude.config.recipes import read_recipe

    with settings_with_files(os.fspath(name), given, check_cancelled) as settings:
        yield read_recipe(os.fspath(name), settings)


def _open_terminal(quiet: bool) -> AbstractContextManager["Terminal | None"]:
    from etude.utils.rng import preserve_global_random

    with preserve_global_random():  # importing rich draws from it
        from etude.reporting.terminal import Terminal

    return closing(Terminal()) if is_rank_zero() and not quiet else nullcontext()


def _printing_warnings() -> AbstractContextManager[None]:
    """Show warnings but no progress, for a loaded model's methods, which are called again and again."""

    def show(message: str) -> None:
        with _open_terminal(quiet=False) as terminal:
            if terminal:
                terminal.warn(message)

    return command_scope(MessageHandler(show))
