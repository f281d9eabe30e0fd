"""The defaults of a run that has a teacher: where its student comes from, and how that is best trained."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from etude.config.recipes import Recipe, load_recipe
from etude.errors import ConfigError
from etude.hf.families.registry import is_bare
from etude.hf.pretrained import Pretrained
from etude.hf.task_config import read_task_config
from etude.model.task import CLASSIFICATION

Student = Literal["cut", "new"]
BY_TEACHER = {"causal": "causal", "masked": "masked", "pairs": "masked", CLASSIFICATION: "classify"}
_WITHOUT_A_HEAD = {"objective.task_weight": 0, "objective.kl_weight": 0, "objective.hidden_weight": 1}
_SHAPE_KEYS = ("model.size", "model.hidden", "model.heads", "model.ffn", "model.family")
_CUT_RATE = 2e-4  # what is left of a language model has more to learn than one that is fine-tuned
_SEQ_LEN = 128


def find_student_origin(recipe: Recipe) -> str:
    """cut, new or pretrained."""
    asked, typed = recipe.typed.get("objective.student"), recipe.typed
    if typed.get("model.pretrained"):
        if asked == "new":
            raise ConfigError(f"objective.student={asked}, but model.pretrained names the student.")
        return "pretrained"
    return asked or ("new" if any(typed.get(key) is not None for key in _SHAPE_KEYS) else "cut")


def distill_defaults(recipe: Recipe, model_of: Callable[[str], Pretrained]) -> dict[str, Any]:
    """They name the objective for the teacher's kind."""
    if not (name := recipe.config().objective.model_dump().get("teacher")):
        raise ConfigError("Name the model to learn from with objective.teacher=MODEL.")
    teacher = model_of(str(name))
    if (kind := teacher.own_kind) not in BY_TEACHER:
        raise ConfigError(
            f"objective.teacher should be causal, masked or a classifier, but its kind is {kind}."
        )
    defaults = _student_defaults(recipe, teacher, for_a_task=kind == CLASSIFICATION)
    if (task := read_task_config(teacher.config)) and task.problem != "regression":
        defaults["objective.labels"] = list(task.labels)
        defaults["objective.numbered"] = task.numbered
    defaults |= _WITHOUT_A_HEAD if is_bare(teacher.config) else {}
    defaults |= {"objective.problem": task.problem} if task else {}
    return defaults | {"objective.name": f"distill_{BY_TEACHER[kind]}"}


def _student_defaults(recipe: Recipe, teacher: Pretrained, for_a_task: bool) -> dict[str, Any]:
    """Those of the recipe that would train the student alone, and its start."""
    config, origin, whole = recipe.config(), find_student_origin(recipe), teacher.saved_architecture
    name, family = config.objective.model_dump()["teacher"], "gpt" if whole.causal else "bert"
    alone = "classify" if for_a_task else family if origin == "new" else "finetune"
    defaults = load_recipe(alone).defaults | {"model.memory": 0 if whole.memory else None}
    # Stored logits are of sequences of one length, whichever student is to use them.
    if not for_a_task and (
        recipe.typed.get("objective.stored_logits") or (origin == "new" and not config.model.size)
    ):
        defaults["data.seq_len"] = min(_SEQ_LEN, whole.context)
    if origin == "new":
        defaults |= {
            "tokenizer.pretrained": name,
            "model.family": load_recipe(family).defaults["model.family"],
        }
    if origin != "cut":
        return defaults
    if config.model.lora.rank:
        raise ConfigError(
            "model.lora is for a student that model.pretrained names. One that is cut trains whole."
        )
    if teacher.uses_backend:
        raise ConfigError(
            f"{name} runs through the adapter, and cannot be cut. Name a student with model.pretrained, "
            "or set objective.student=new."
        )
    layers = config.model.layers or max(1, whole.layers // 2)
    if layers > whole.layers:
        raise ConfigError(f"model.layers={layers}, but the teacher has only {whole.layers} to cut from.")
    kept = np.linspace(0, whole.layers - 1, layers).round().astype(int).tolist()
    defaults |= {"model.pretrained": name, "model.keep_layers": kept}
    return defaults | ({} if for_a_task or "optim.name" in recipe.typed else {"optim.lr": _CUT_RATE})
