"""A model's config, checked before anything is built from it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from etude.config.stored import validate_stored
from etude.errors import ModelError, error_context
from etude.hf.backend_loading import INHERITANCE, read_backend_config
from etude.hf.families.registry import FAMILIES, why_not_native
from etude.hf.inheritance import read_inherited
from etude.hf.limits import check_counts
from etude.hf.task_config import read_task_config
from etude.utils.files import display_path, read_json

FORMAT = 1
CONFIG_FILE = "config.json"


def read_model_config(folder: Path) -> dict[str, Any]:
    config = read_json(folder / CONFIG_FILE, ModelError)
    config.pop(INHERITANCE, None)
    if family := FAMILIES.get(str(config.get("model_type"))):
        config = family.without_aliases(config)
    check_config(config, display_path(folder / CONFIG_FILE))
    return config


def check_config(config: Mapping[str, Any], file: str) -> None:
    validate_stored(dict[str, Any], config, file)
    with error_context(file):
        check_format(config)
        validate_stored(str, config.get("model_type"), "model_type")
        validate_stored(list[str] | None, config.get("architectures"), "architectures")
        check_counts(config)
        read_inherited(config)
        task = read_task_config(config)
        if why_not_native(config):
            read_backend_config(config)
            return
        family = FAMILIES[config["model_type"]]
        layers = family.read_config(config).layers
        if task and task.kind not in family.classes:
            raise ModelError(f"A {family.name} model has no head for {task.kind}.")
        if task and isinstance(task.layer, int) and not -layers - 1 <= task.layer <= layers:
            raise ModelError(f"Its head reads layer {task.layer}, but it has {layers}.")


def check_format(config: Mapping[str, Any]) -> None:
    if validate_stored(int, config.get("etude_format", FORMAT), "etude_format") > FORMAT:
        raise ModelError("The model was written by a later Etude. Upgrade to open it.")
