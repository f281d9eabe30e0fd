"""The tasks, by the `kind` that a model's `TaskConfig` stores.

To add one, write a module with its reader, its pipeline and a `Task`, and list it here. Model folders, the
transformers backend, LoRA adapters, model cards and `etude predict` look it up, and an objective trains it.
"""

import re
from collections.abc import Mapping
from typing import Any

from etude.model.config import TransformerConfig
from etude.model.heads import AcousticModel
from etude.model.networks import CausalLM, Discriminator, InfillingLM, MaskedLM, MaskedPairLM, NativeNetwork
from etude.tasks.audio import AUDIO_CLASSIFICATION
from etude.tasks.base import Task
from etude.tasks.choice import MULTIPLE_CHOICE
from etude.tasks.classification import TEXT_CLASSIFICATION
from etude.tasks.questions import QUESTION_ANSWERING
from etude.tasks.reward import REWARD_MODELLING
from etude.tasks.seq2seq import TEXT_TO_TEXT
from etude.tasks.tagging import TOKEN_CLASSIFICATION
from etude.tasks.transcription import CTC_TRANSCRIPTION, WHISPER_TRANSCRIPTION

_TASKS = (
    TEXT_CLASSIFICATION,
    MULTIPLE_CHOICE,
    TOKEN_CLASSIFICATION,
    REWARD_MODELLING,
    QUESTION_ANSWERING,
    TEXT_TO_TEXT,
    AUDIO_CLASSIFICATION,
    CTC_TRANSCRIPTION,
    WHISPER_TRANSCRIPTION,
)
# The first task of each kind. A model from elsewhere is read as the first one that has its class.
TASKS = {task.kind: next(first for first in _TASKS if first.kind == task.kind) for task in _TASKS}

_OTHER_NETWORKS = (CausalLM, InfillingLM, MaskedLM, MaskedPairLM, Discriminator)


def find_task(kind: str, architecture: TransformerConfig) -> Task | None:
    """Return the task of a network of this kind, or None for a kind with no task, such as `causal`."""
    return next((task for task in list_tasks(architecture.body) if task.kind == kind), None)


def find_only_task(config: Mapping[str, Any]) -> Task | None:
    """Return the task of an HF config whose architecture has only one, as T5 and Whisper have."""
    task = next((task for task in _TASKS if config.get("model_type") in task.model_types), None)
    name = "".join(config.get("architectures") or ())
    has_other_head = re.search("For(?!ConditionalGeneration|CTC|PreTraining)|EncoderModel", name)
    return None if has_other_head else task


def list_tasks(body: str) -> list[Task]:
    """Return the tasks that a model with this kind of body can learn."""
    return [task for task in _TASKS if body in task.bodies]


def network_class(kind: str, architecture: TransformerConfig) -> type[NativeNetwork]:
    """Return Etude's own network of this kind, or one without a head if it has none."""
    task = find_task(kind, architecture)
    if task and task.head:
        return task.head
    networks = (AcousticModel,) if architecture.audio else _OTHER_NETWORKS
    return next((network for network in networks if network.kind == kind), NativeNetwork)
