"""`prepare`: a run's data, made ready in the cache."""

from typing import Any

from etude.assembly.open_run import RunRequest
from etude.assembly.resolve import is_confidential
from etude.config.recipes import Recipe
from etude.objectives.registry import find_objective
from etude.utils.logging import confidential


def prepare(recipe: Recipe) -> dict[str, Any]:
    with confidential(is_confidential(recipe.config())):
        materials = RunRequest(recipe, False).prepare()
        if find_objective(materials.config.objective.name).prepares:
            materials.objective(0, starting=True).splits()
        return materials.corpus.describe()
