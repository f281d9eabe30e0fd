"""How a model folder stores a task: a head's in `config.json`, and a cloze pattern in files of its own.

The cloze files lie beside a language model that stays as it is, so that `transformers` still loads it.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field

from etude.config.settings import StoredInt, validate_stored
from etude.data.labelled.labels import sort_labels
from etude.data.labelled.saved_head import SavedHead
from etude.errors import ModelError, error_context
from etude.hf.limits import FINITE, MAX_LABELS, MAX_POSITIONS, int_between
from etude.hf.tensor_files import LazyTensor, open_tensors, write_tensors
from etude.model.config import CHOICE, CLASSIFICATION, CTC, DECODER, ENCODER, MIX, TaskConfig
from etude.model.lazy_weights import swap_values
from etude.model.networks import ClozeHead, Network, PromptEncoder
from etude.tasks.cloze import ClozeTask
from etude.tasks.ctc import find_blank
from etude.tasks.registry import TASKS, find_only_task, list_tasks
from etude.utils.files import read_json, to_json, write_files

FIELD = "etude_task"
CLASS_ENDINGS = {kind: task.stock_class for kind, task in TASKS.items()}
_PROBLEMS = {
    "single_label": "single_label_classification",
    "multi_label": "multi_label_classification",
    "regression": "regression",
}
_HF_FIELDS = ("id2label", "label2id", "num_labels", "_num_labels", "problem_type")
_LABEL_COUNT = int_between(1, MAX_LABELS)
_STRICTER_TYPES: dict[str, Any] = {  # for fields whose types in `TaskConfig` allow too much
    "kind": Literal[tuple(CLASS_ENDINGS)],
    "seq_len": int_between(1, MAX_POSITIONS),
    "layer": int | Literal[MIX],
    "shift": FINITE,
    "scale": FINITE,
    "target_range": tuple[()] | tuple[FINITE, FINITE],
    "thresholds": tuple[Annotated[float, Field(ge=0, le=1)], ...],
    "answers_from": Literal[0, 1],
    "max_answer_tokens": int_between(1, MAX_POSITIONS),
}
# Left out while they have their default values, which are right for most tasks.
_OMITTED_WHEN_DEFAULT = (
    *("one_logit", "thresholds", "answers_from", "target_range", "whole_targets"),
    *("max_answer_tokens", "abstains", "prefix"),
)
CLOZE_FILE = "etude_cloze.json"
PROMPTS_FILE = "etude_prompts.safetensors"


def stock_task_classes(stem: str, causal: bool = False) -> dict[str, str]:
    """Return a family's class for each task. A decoder scores a choice as a classifier with one output."""
    classes = {task.kind: stem + task.stock_class for task in list_tasks(DECODER if causal else ENCODER)}
    return classes | ({CHOICE: classes[CLASSIFICATION]} if causal else {})


def read_task_config(config: Mapping[str, Any]) -> TaskConfig | None:
    """Read the task from a `transformers` config, whoever wrote it, or return None if it has no head."""
    stored = validate_stored(dict[str, Any], config.get(FIELD) or {}, FIELD)
    for name, stricter in _STRICTER_TYPES.items():
        if stored.get(name) is not None:
            validate_stored(stricter, stored[name], f"{FIELD}: {name}")
    names = "".join(config.get("architectures") or ())
    kind = stored.get("kind") or next(
        (kind for kind, end in CLASS_ENDINGS.items() if names.endswith(end)), None
    )
    if kind is None and (only := find_only_task(config)) and only.head is None:  # it is whole without a head
        kind = only.kind
    if kind is None:
        return None
    try:
        labels = {int(index): str(label) for index, label in (config.get("id2label") or {}).items()}
        count = len(labels) or validate_stored(_LABEL_COUNT, config.get("num_labels") or 2, "num_labels")
        ordered = tuple(labels[index] if labels else f"LABEL_{index}" for index in range(count))
        problem = {theirs: ours for ours, theirs in _PROBLEMS.items()}.get(config.get("problem_type") or "")
        problem = problem or ("regression" if kind == CLASSIFICATION and count == 1 else "single_label")
        values = stored | {
            "kind": kind,
            "labels": ordered if TASKS[kind].outputs is None else TASKS[kind].outputs,
            "problem": problem,
        }
        if stored.get("one_logit"):
            values |= {"labels": stored["labels"], "problem": "single_label"}
        elif stored and "numbered" not in stored:  # any order but the sorted one was given by its user
            values["numbered"] = kind != CLASSIFICATION or list(ordered) != sort_labels(ordered)
        task: TaskConfig = validate_stored(TaskConfig, asdict(TaskConfig(**values)), FIELD)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ModelError(f"Its id2label, problem_type or {FIELD} is damaged.") from None
    if len(task.thresholds) not in (0, count) or (task.one_logit and (count, len(task.labels)) != (1, 2)):
        raise ModelError(f"The thresholds or labels in its {FIELD} do not fit its id2label.")
    return task


def read_saved_head(config: Mapping[str, Any]) -> SavedHead | None:
    """Return the head that the config describes, if any, for matching labels against."""
    task = read_task_config(config)
    return SavedHead(task) if task else None


def read_pad_id(config: Mapping[str, Any]) -> int | None:
    """Return the token by which a decoder's classifier in `transformers` finds the end of each row."""
    text = config.get("text_config")
    pad_id = (text if text and isinstance(text, Mapping) else config).get("pad_token_id")
    return pad_id if isinstance(pad_id, int) else None


def with_task_config(config: Mapping[str, Any], task: TaskConfig | None) -> dict[str, Any]:
    """Return the config with this task in place of any that it had."""
    result = {name: value for name, value in config.items() if name not in (FIELD, *_HF_FIELDS)}
    if task is None:
        return result
    skipped = ["problem", *(name for name in _OMITTED_WHEN_DEFAULT if not getattr(task, name))]
    skipped += [] if task.audio_column else ["audio_column", "segment_columns", "layer"]
    skipped += [] if task.one_logit else ["labels"]
    stored = {name: value for name, value in asdict(task).items() if name not in skipped}
    if not task.labels:
        return result | {FIELD: stored}
    if task.kind == CTC:
        result |= {"vocab_size": len(task.labels), "pad_token_id": find_blank(task.labels)}
    # `transformers` reads a lone logit through a sigmoid only as one of several labels.
    problem = "multi_label" if task.one_logit else task.problem
    return result | {
        "id2label": {str(index): label for index, label in enumerate(task.outputs)},
        "label2id": {label: index for index, label in enumerate(task.outputs)},
        "problem_type": _PROBLEMS[problem] if task.kind == CLASSIFICATION else None,
        FIELD: stored,
    }


@dataclass(frozen=True)
class _ClozeDescription:
    task: ClozeTask
    seq_len: StoredInt
    length_penalty: float
    width: int
    encoder: PromptEncoder


def write_cloze(folder: Path, head: ClozeHead | None) -> None:
    """Write a cloze head's pattern and prompts into a model folder, if there is a head."""
    if head is not None:
        write_files(folder, {CLOZE_FILE: to_json(head.description(exported=True))})
        if head.prompts is not None:
            write_tensors(folder / PROMPTS_FILE, {"vectors": LazyTensor.of(head.prompts.final_vectors())})


def read_cloze(folder: Path, network: Network) -> ClozeHead | None:
    """Read the cloze head of a model folder, if it has one."""
    if not (folder / CLOZE_FILE).is_file():
        return None
    description = read_json(folder / CLOZE_FILE, ModelError)
    with error_context(CLOZE_FILE):
        head = build_cloze_head(description, network)
        if head.prompts is not None and head.prompts.encoder != "none":
            raise ModelError("encoder should be none, since a model folder holds the prompts themselves.")
    if head.prompts is not None:
        vectors, shape = open_tensors(folder / PROMPTS_FILE).get("vectors"), head.prompts.vectors.shape
        if vectors is None or vectors.shape != shape:
            raise ModelError(f"{PROMPTS_FILE} lacks the {list(shape)} vectors that {CLOZE_FILE} implies.")
        swap_values(head.prompts.vectors, vectors.read().to(torch.float32, copy=True))
    return head


def build_cloze_head(description: Any, network: Network) -> ClozeHead:
    """Build the described head, after checking that it fits the network. Its prompts are yet to be filled."""
    stored: _ClozeDescription = validate_stored(_ClozeDescription, description, "cloze")
    embedding: Any = network.token_embedding.weight
    architecture = network.architecture
    if architecture.task or architecture.audio or network.kind in ("headless", "discriminator"):
        raise ModelError("A cloze pattern needs a language model.")
    if stored.width != embedding.size(1) or not 1 < stored.seq_len <= architecture.context:
        raise ModelError("The cloze pattern's width or seq_len does not fit the model.")
    if len(stored.task.labels) != len(stored.task.words) or not (
        stored.task.labels or stored.task.choice_columns
    ):
        raise ModelError("The cloze pattern needs a word for each label, or columns of choices.")
    with torch.random.fork_rng([]):
        return ClozeHead(stored.task, stored.seq_len, stored.length_penalty, stored.width, stored.encoder)
