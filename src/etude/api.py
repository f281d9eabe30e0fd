"""The verbs, for Python. Each imports what it needs when it is called."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from etude.observer import Observer
from etude.privacy import confidential

if TYPE_CHECKING:
    from etude.inference.model import Model
    from etude.workflows.train import RunResult

PathLike = str | os.PathLike[str]
Columns = str | Sequence[str] | None


def train(
    recipe: PathLike = "gpt", *, overwrite: bool = False, quiet: bool = False, **settings: Any
) -> "RunResult":
    """Start the run that these settings describe, or continue it.

    Settings are given by section: `train("gpt", data={"train": "my.txt"}, seed=1)`. A signal pauses
    the run, which the result reports; one that comes before there is a run raises `PausedEarly`.
    """
    from etude.engine.stopping import Signals

    with Signals() as signals, display_for(quiet) as display:
        parsed = _recipe(recipe, settings)
        from etude.workflows.train import train

        return train(parsed, overwrite, display, signals)


def prepare(recipe: PathLike = "gpt", *, quiet: bool = False, **settings: Any) -> dict[str, Any]:
    """Tokenize the data as `train` would. Gives each split's tokens and token stores, or rows, by source."""
    parsed = _recipe(recipe, settings)
    from etude.objectives.registry import find_objective
    from etude.workflows.opening import Request
    from etude.workflows.specialise import is_confidential

    with display_for(quiet) as display, confidential(is_confidential(parsed.config())):
        materials = Request(parsed, False, display).prepare()
        if find_objective(materials.config.objective.name).prepares:
            materials.objective(0, display).splits()
        return materials.corpus.describe()


def load(model: PathLike, *, device: str = "auto", quiet: bool = False) -> "Model":
    """Load a run folder, a checkpoint, a Hugging Face folder or a hub name."""
    from etude.workflows.load import load_model

    with display_for(quiet) as display:
        return load_model(os.fspath(model), display, device)


def generate(
    model: PathLike, prompt: str | Sequence[Any] = "", *, tensor: int = 1, quiet: bool = False, **options: Any
) -> Any:
    """As `load(model).generate(prompt, **options)`, with the model split over `tensor` processes."""
    from etude.inference.model import as_prompts
    from etude.inference.sampling import Sampling
    from etude.workflows.generate import writer_of

    sampling, prompts = Sampling(**options), as_prompts(prompt)
    with display_for(quiet) as display, writer_of(os.fspath(model), sampling, tensor, display) as writer:
        texts = [result["text"] for result in writer.results(prompts)]
    return texts if prompts is prompt or sampling.samples > 1 else texts[0]


def eval(
    model: PathLike,
    task: str,
    data: PathLike,
    *,
    output: PathLike | None = None,
    tensor: int = 1,
    quiet: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """A model's figures on `data`. The options are those of `etude eval`, with `label_words` a mapping."""
    from etude.evaluation.options import Options
    from etude.workflows.evaluate import evaluate

    chosen = Options(**{k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in options.items()})
    with display_for(quiet) as display:
        return evaluate(os.fspath(model), task, os.fspath(data), chosen, _path(output), tensor, display)


def predict(
    model: PathLike,
    file: PathLike,
    *,
    output: PathLike | None = None,
    text_column: Columns = None,
    choice_column: Columns = None,
    audio_column: str | None = None,
    quiet: bool = False,
) -> list[dict[str, Any]]:
    """Each row of `file`, in order, with its `prediction`. They are also written to `output`, if given."""
    from etude.data.columns import Asked, input_column
    from etude.workflows.predict import predict

    text, choices = input_column(text_column, audio_column), Asked(choice_column, "--choice-column")
    with display_for(quiet) as display:
        return predict(os.fspath(model), os.fspath(file), _path(output), text, choices, display)


def embed(
    model: PathLike,
    file: PathLike,
    *,
    output: PathLike | None = None,
    text_column: Columns = None,
    audio_column: str | None = None,
    pooling: str = "mean",
    quiet: bool = False,
    **options: Any,
) -> Any:
    """An array with a vector for each row of `file`; or with `pooling="none"`, an array for each row.

    The options are `layer`, `normalize` and `context`, as for `etude embed`.
    """
    from etude.data.columns import input_column
    from etude.inference.embed import Embedding
    from etude.workflows.embed import embed_file

    path, asked = os.fspath(file), input_column(text_column, audio_column)
    with display_for(quiet) as display:
        return embed_file(
            os.fspath(model), path, _path(output), asked, display, Embedding(pooling, **options)
        )


def export(
    model: PathLike,
    destination: PathLike,
    *,
    format: str = "hf",
    dtype: str = "fp32",
    shape: str | None = None,
    quiet: bool = False,
) -> Path:
    """Write a model and its tokenizer to a new folder, which `transformers` loads; or with `format`, a LoRA
    run's adapter for `peft` or an encoder for `onnx`.

    A `shape` names a sub-model, as in `layers=3,hidden=128`.
    """
    from etude.workflows.export import export

    with display_for(quiet) as display:
        return export(os.fspath(model), Path(destination), format, dtype, shape, display)


def search(
    run: PathLike,
    *,
    task: PathLike | None = None,
    fine_tuning: Mapping[str, Any] | None = None,
    quiet: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """A supernet's best sub-model within a budget. The options are those of `etude search`.

    `fine_tuning` has settings for scoring on `task`, by section or by dotted key.
    """
    from etude.addresses import without_credentials
    from etude.config.keys import flatten
    from etude.errors import InputError
    from etude.workflows.search import Search, search

    settings = flatten(fine_tuning or {}) | ({"data.train": os.fspath(task)} if task else {})
    if settings and "data.train" not in settings:
        raise InputError(f"{next(iter(settings))} is for fine-tuning on a table. Name one with --task.")
    with display_for(quiet) as display:
        return search(Path(run), Search(**options), without_credentials(settings), display)


def recipes(name: PathLike | None = None) -> str:
    """The list of the built-in recipes, or one recipe as YAML with every key explained."""
    from etude.config.recipes import built_in_recipes
    from etude.workflows.recipes import explain_recipe

    if name is not None:
        return explain_recipe(os.fspath(name))
    return "".join(f"{recipe:12}{summary}\n" for recipe, summary in built_in_recipes().items())


def _path(given: PathLike | None) -> Path | None:
    return Path(given).expanduser() if given else None


def _recipe(name: PathLike, settings: Mapping[str, Any]) -> Any:
    from etude.config.keys import flatten
    from etude.workflows.recipes import recipe_with

    return recipe_with(os.fspath(name), flatten(settings))


@contextmanager
def display_for(quiet: bool) -> Iterator[Observer]:
    from etude.data.remarks import remarks_to
    from etude.parallel.environment import speaks
    from etude.reporting.terminal import Terminal
    from etude.workflows.addressing import addressing

    display = Terminal() if speaks() and not quiet else Observer()
    try:
        with addressing(display) as observer, remarks_to(observer):
            yield observer
    finally:
        display.close()
