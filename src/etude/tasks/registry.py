"""The tasks, by the `kind` that a model's `TaskConfig` stores.

To add one, write a module with its reader, its pipeline and a `Task`, and list it here. Model folders, the
transformers backend, adapters, model cards and `etude predict` look it up, and an objective trains it.
"""

from etude.model.config import TransformerConfig
from etude.tasks.audio import AUDIO_CLASSIFICATION
from etude.tasks.base import Task
from etude.tasks.choice import MULTIPLE_CHOICE
from etude.tasks.classification import TEXT_CLASSIFICATION
from etude.tasks.tagging import TOKEN_CLASSIFICATION

TASKS = {task.head.kind: task for task in (TEXT_CLASSIFICATION, MULTIPLE_CHOICE, TOKEN_CLASSIFICATION)}
AUDIO_TASKS = {task.head.kind: task for task in (AUDIO_CLASSIFICATION,)}


def find_task(kind: str, architecture: TransformerConfig) -> Task | None:
    """Return the task of a network of this kind, or None for a kind with no task, such as `causal`."""
    return (AUDIO_TASKS if architecture.audio else TASKS).get(kind)
