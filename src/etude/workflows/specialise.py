"""Recipes whose defaults depend on a model, such as a teacher."""

from dataclasses import replace
from pathlib import Path

from etude.config.keys import merge
from etude.config.recipes import Recipe
from etude.config.schema import OWN_OBJECTIVE, ModelConfig
from etude.engine.run_folder import RunFolder
from etude.hub.pretrained import Pretrained
from etude.objectives.registry import find_objective
from etude.observer import Observer
from etude.workflows.load import find_model


def specialised(recipe: Recipe) -> Recipe:
    """With those defaults. A branch takes only the objective, which its parent had chosen."""
    config = recipe.config()
    if config.objective.name == OWN_OBJECTIVE:
        return recipe

    def model_of(name: str) -> Pretrained:
        return Pretrained(find_model(name, Observer()).config(), ModelConfig())

    kind, parent = find_objective(config.objective.name), config.train.branch_from
    if parent is None:
        defaults = kind.recipe_defaults(recipe, model_of)
    elif (stored := _stored_objective(parent, config.out)) and issubclass(find_objective(stored), kind):
        defaults = {"objective.name": stored}
    else:
        return recipe
    typed = {
        key: value for key, value in recipe.typed.items() if key != "objective.name" or key not in defaults
    }
    return replace(recipe, defaults=merge(recipe.defaults, defaults), typed=typed)


def _stored_objective(*folders: str | None) -> str | None:
    """Of the first that is a run or a checkpoint."""
    runs = (RunFolder(Path(folder)) for folder in folders if folder)
    return next((run.config().objective.name for run in runs if run.config_file.is_file()), None)
