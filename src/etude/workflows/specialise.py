"""Recipes whose defaults depend on a model, such as a teacher."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from etude.config.keys import merge
from etude.config.recipes import Recipe
from etude.config.schema import OWN_OBJECTIVE, Config, ModelConfig
from etude.engine.run_folder import RunFolder
from etude.errors import ModelError
from etude.hub.pretrained import Pretrained
from etude.objectives.listening import listens
from etude.objectives.registry import find_objective
from etude.observer import Observer
from etude.workflows.load import find_model


def specialised(recipe: Recipe) -> Recipe:
    """With those defaults. A branch takes only the objective, which its parent had chosen."""
    config = recipe.config()

    def model_of(name: str) -> Pretrained:
        return Pretrained(find_model(name, Observer()).config(), ModelConfig())

    name, parent = config.objective.name, config.train.branch_from
    if name == OWN_OBJECTIVE:  # which model it is can wait, but not which kind of data
        defaults = {"objective.name": _acoustic_method(config, model_of)} if listens(config, model_of) else {}
    elif parent is None:
        defaults = find_objective(name).recipe_defaults(recipe, model_of)
    elif (stored := _stored_config(parent, config.out)) and _is_kind_of(stored.objective.name, name):
        defaults = {"objective.name": stored.objective.name}
    else:
        return recipe
    typed = {
        key: value for key, value in recipe.typed.items() if key != "objective.name" or key not in defaults
    }
    return replace(recipe, defaults=merge(recipe.defaults, defaults), typed=typed)


def _is_kind_of(stored: str, name: str) -> bool:
    """A subclass; or a sibling that the recipe chose by its data, as classify_audio is of classify."""
    return stored.startswith(f"{name}_") or issubclass(find_objective(stored), find_objective(name))


def _acoustic_method(config: Config, model_of: Callable[[str], Pretrained]) -> str:
    with suppress(ModelError):  # a run that continues has it stored
        if config.model.pretrained and model_of(config.model.pretrained).saved_architecture.features == "mel":
            return "mockingjay"
    return "tera"


def is_confidential(config: Config) -> bool:
    """As typed, or as a branch inherits it."""
    parent = config.train.branch_from
    stored = _stored_config(parent, config.out) if parent else None
    return config.data.confidential or (stored is not None and stored.data.confidential)


def _stored_config(*folders: str | None) -> Config | None:
    """Of the first that is a run or a checkpoint."""
    runs = (RunFolder(Path(folder)) for folder in folders if folder)
    return next((run.config() for run in runs if run.config_file.is_file()), None)
