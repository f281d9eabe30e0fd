"""A task as fields of `transformers`' config."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from etude.errors import ModelError
from etude.model.task import CHOICE, CLASSIFICATION, TAGGING, Task

FIELD = "etude_task"
CLASS_ENDINGS = {
    CLASSIFICATION: "ForSequenceClassification",
    CHOICE: "ForMultipleChoice",
    TAGGING: "ForTokenClassification",
}
_PROBLEMS = {
    "single_label": "single_label_classification",
    "multi_label": "multi_label_classification",
    "regression": "regression",
}
_THEIRS = ("id2label", "label2id", "num_labels", "_num_labels", "problem_type")


def task_classes(stem: str, causal: bool = False) -> dict[str, str]:
    """Decoders have no class for multiple choice, and score each choice as a classifier with one output."""
    classes = {kind: stem + ending for kind, ending in CLASS_ENDINGS.items()}
    return classes | ({CHOICE: classes[CLASSIFICATION]} if causal else {})


def task_of(config: Mapping[str, Any]) -> Task | None:
    own = config.get(FIELD) or {}
    names = "".join(config.get("architectures") or ())
    kind = own.get("kind") or next((kind for kind, end in CLASS_ENDINGS.items() if names.endswith(end)), None)
    if kind is None:
        return None
    try:
        labels = {int(index): str(label) for index, label in (config.get("id2label") or {}).items()}
        count = len(labels) or config.get("num_labels") or 2
        ordered = tuple(labels[index] if labels else f"LABEL_{index}" for index in range(count))
        problem = {theirs: ours for ours, theirs in _PROBLEMS.items()}.get(config.get("problem_type") or "")
        problem = problem or ("regression" if kind == CLASSIFICATION and count == 1 else "single_label")
        values: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value for name, value in own.items()
        }
        values |= {"kind": kind, "labels": ("score",) if kind == CHOICE else ordered, "problem": problem}
        return Task(**values)
    except (KeyError, TypeError, ValueError):
        raise ModelError(f"The config's id2label or {FIELD} is damaged.") from None


def with_task(config: Mapping[str, Any], task: Task | None) -> dict[str, Any]:
    """In place of any that the config had."""
    result = {name: value for name, value in config.items() if name not in (FIELD, *_THEIRS)}
    if task is None:
        return result
    skipped = ("labels", "problem", *(() if task.audio_column else ("audio_column", "layer")))
    own = {name: value for name, value in asdict(task).items() if name not in skipped}
    return result | {
        "id2label": {str(index): label for index, label in enumerate(task.labels)},
        "label2id": {label: index for index, label in enumerate(task.labels)},
        "problem_type": _PROBLEMS[task.problem] if task.kind == CLASSIFICATION else None,
        FIELD: own,
    }
