"""The tasks, by the `kind` that a model's `TaskConfig` stores.

To add one, write a module with its reader, its pipeline and a `Task`, and list it here. Model folders, the
transformers backend, LoRA adapters, model cards and `etude predict` look it up, and an objective trains it.
"""

from etude.model.config import TransformerConfig
from etude.model.heads import AcousticModel
from etude.model.networks import CausalLM, Discriminator, InfillingLM, MaskedLM, MaskedPairLM, NativeNetwork
from etude.tasks.audio import AUDIO_CLASSIFICATION
from etude.tasks.base import Task
from etude.tasks.choice import MULTIPLE_CHOICE
from etude.tasks.classification import TEXT_CLASSIFICATION
from etude.tasks.reward import REWARD_MODELLING
from etude.tasks.tagging import TOKEN_CLASSIFICATION

# A model from elsewhere is read as the first task that has its class.
TASKS = {
    task.head.kind: task
    for task in (TEXT_CLASSIFICATION, MULTIPLE_CHOICE, TOKEN_CLASSIFICATION, REWARD_MODELLING)
}
AUDIO_TASKS = {task.head.kind: task for task in (AUDIO_CLASSIFICATION,)}

_OTHER_NETWORKS = (CausalLM, InfillingLM, MaskedLM, MaskedPairLM, Discriminator)


def find_task(kind: str, architecture: TransformerConfig) -> Task | None:
    """Return the task of a network of this kind, or None for a kind with no task, such as `causal`."""
    return (AUDIO_TASKS if architecture.audio else TASKS).get(kind)


def network_class(kind: str, architecture: TransformerConfig) -> type[NativeNetwork]:
    """Return Etude's own network of this kind, or one without a head if it has none."""
    if task := find_task(kind, architecture):
        return task.head
    networks = (AcousticModel,) if architecture.audio else _OTHER_NETWORKS
    return next((network for network in networks if network.kind == kind), NativeNetwork)
