"""`recipes`, and reading the RECIPE of any other verb."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from etude.config.explain import explain
from etude.config.keys import build_options
from etude.config.recipes import Recipe, load_recipe
from etude.config.schema import OWN_OBJECTIVE, ObjectiveConfig
from etude.markers import holds_run


def recipe_with(name: str, settings: Mapping[str, Any]) -> Recipe:
    """Checked at once, so that a typing mistake does not wait for PyTorch to be imported."""
    recipe = load_recipe(name)
    path = Path(name)
    if path.name == "config.yaml" and holds_run(path.parent):
        recipe = recipe.overridden({"out": path.parent})  # the run may have moved
    recipe = recipe.overridden(settings)
    recipe.config()
    return recipe


def explain_recipe(name: str) -> str:
    from etude.objectives.registry import find_objective

    config = load_recipe(name).config()
    if config.objective.name == OWN_OBJECTIVE:  # its options depend on the model
        return explain(config, ObjectiveConfig(name=OWN_OBJECTIVE))
    return explain(config, build_options(find_objective(config.objective.name).Options, config))
