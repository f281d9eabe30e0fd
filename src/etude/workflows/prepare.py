"""`prepare`: a run's data, made ready in the cache."""

from typing import Any

from etude.config.recipes import Recipe
from etude.objectives.registry import find_objective
from etude.observer import Observer
from etude.privacy import confidential
from etude.workflows.opening import Request
from etude.workflows.specialise import is_confidential


def prepare(recipe: Recipe, observer: Observer) -> dict[str, Any]:
    with confidential(is_confidential(recipe.config())):
        materials = Request(recipe, False, observer).prepare()
        if find_objective(materials.config.objective.name).prepares:
            materials.objective(0, observer).splits()
        return materials.corpus.describe()
