"""A task as fields of `transformers`' config."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Annotated, Any, Literal

from pydantic import Field

from etude.config.stored import validate_stored
from etude.data.labelled.heads import SavedHead
from etude.data.labelled.labels import sort_labels
from etude.errors import ModelError
from etude.hf.limits import FINITE, MOST_LABELS, MOST_POSITIONS, whole
from etude.model.task import CHOICE, CLASSIFICATION, MIX, TAGGING, TaskConfig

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
_LABEL_COUNT = whole(1, MOST_LABELS)
_NARROWER: dict[str, Any] = {  # than their types in `TaskConfig`
    "kind": Literal[tuple(CLASS_ENDINGS)],
    "seq_len": whole(1, MOST_POSITIONS),
    "layer": int | Literal[MIX],
    "shift": FINITE,
    "scale": FINITE,
    "target_range": tuple[()] | tuple[FINITE, FINITE],
    "thresholds": tuple[Annotated[float, Field(ge=0, le=1)], ...],
    "answers_from": Literal[0, 1],
}
# Left out while they have their default values, which are right for most tasks.
_RARE = ("one_logit", "thresholds", "answers_from", "target_range", "whole_targets")


def stock_task_classes(stem: str, causal: bool = False) -> dict[str, str]:
    """Decoders have no class for multiple choice, and score each choice as a classifier with one output."""
    classes = {kind: stem + ending for kind, ending in CLASS_ENDINGS.items()}
    return classes | ({CHOICE: classes[CLASSIFICATION]} if causal else {})


def read_task_config(config: Mapping[str, Any]) -> TaskConfig | None:
    own = validate_stored(dict[str, Any], config.get(FIELD) or {}, FIELD)
    for name, narrower in _NARROWER.items():
        if own.get(name) is not None:
            validate_stored(narrower, own[name], f"{FIELD}: {name}")
    names = "".join(config.get("architectures") or ())
    kind = own.get("kind") or next((kind for kind, end in CLASS_ENDINGS.items() if names.endswith(end)), None)
    if kind is None:
        return None
    try:
        labels = {int(index): str(label) for index, label in (config.get("id2label") or {}).items()}
        count = len(labels) or validate_stored(_LABEL_COUNT, config.get("num_labels") or 2, "num_labels")
        ordered = tuple(labels[index] if labels else f"LABEL_{index}" for index in range(count))
        problem = {theirs: ours for ours, theirs in _PROBLEMS.items()}.get(config.get("problem_type") or "")
        problem = problem or ("regression" if kind == CLASSIFICATION and count == 1 else "single_label")
        values = own | {"kind": kind, "labels": ("score",) if kind == CHOICE else ordered, "problem": problem}
        if own.get("one_logit"):
            values |= {"labels": own["labels"], "problem": "single_label"}
        elif own and "numbered" not in own:  # any order but the sorted one was given by its user
            values["numbered"] = kind != CLASSIFICATION or list(ordered) != sort_labels(ordered)
        task: TaskConfig = validate_stored(TaskConfig, asdict(TaskConfig(**values)), FIELD)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ModelError(f"Its id2label, problem_type or {FIELD} is damaged.") from None
    if len(task.thresholds) not in (0, count) or (task.one_logit and (count, len(task.labels)) != (1, 2)):
        raise ModelError(f"The thresholds or labels in its {FIELD} do not fit its id2label.")
    return task


def read_saved_head(config: Mapping[str, Any]) -> SavedHead | None:
    task = read_task_config(config)
    return task.head if task else None


def with_task_config(config: Mapping[str, Any], task: TaskConfig | None) -> dict[str, Any]:
    """In place of any that the config had."""
    result = {name: value for name, value in config.items() if name not in (FIELD, *_THEIRS)}
    if task is None:
        return result
    skipped = ["problem", *(name for name in _RARE if not getattr(task, name))]
    skipped += [] if task.audio_column else ["audio_column", "segment_columns", "layer"]
    skipped += [] if task.one_logit else ["labels"]
    own = {name: value for name, value in asdict(task).items() if name not in skipped}
    # `transformers` reads a lone logit through a sigmoid only as one of several labels.
    problem = "multi_label" if task.one_logit else task.problem
    return result | {
        "id2label": {str(index): label for index, label in enumerate(task.outputs)},
        "label2id": {label: index for index, label in enumerate(task.outputs)},
        "problem_type": _PROBLEMS[problem] if task.kind == CLASSIFICATION else None,
        FIELD: own,
    }
