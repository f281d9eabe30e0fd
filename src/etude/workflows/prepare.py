"""`etude prepare`: tokenizing a run's data into the cache, ahead of training."""

from typing import Any

from etude.assembly.open_run import RunRequest
from etude.assembly.resolve import is_confidential
from etude.config.recipes import Recipe
from etude.objectives.registry import find_objective
from etude.utils.logging import confidential


def prepare(recipe: Recipe) -> dict[str, Any]:
    """Prepare the data as `train` would, and return the size of each split by source."""
    with confidential(is_confidential(recipe.config())):
        inputs = RunRequest(recipe, False).prepare()
        if find_objective(inputs.config.objective.name).prepares:
            inputs.build_objective(0, starting=True).splits()
        return inputs.corpus.describe()
