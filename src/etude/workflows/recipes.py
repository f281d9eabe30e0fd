"""`recipes`, and reading the RECIPE of any other verb."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from etude.config import user_code
from etude.config.fields import Section
from etude.config.recipes import Recipe, find_moved_data, load_recipe
from etude.config.schema import OWN_OBJECTIVE, Config, ObjectiveConfig
from etude.config.settings import build_options
from etude.config.yaml_io import explain
from etude.utils.files import is_run_folder

_CODE_KEYS = ("objective.name", "callbacks")


def read_recipe(name: str, settings: Mapping[str, Any]) -> Recipe:
    """Checked at once, so that a typing mistake does not wait for PyTorch to be imported."""
    recipe = load_recipe(name)
    path = Path(name)
    if path.name == "config.yaml" and is_run_folder(path.parent):
        recipe = recipe.with_overrides({"out": path.parent} | find_moved_data(recipe.config(), path.parent))
    recipe = recipe.with_overrides(
        {key: _by_name(v) if key in _CODE_KEYS else v for key, v in settings.items()}
    )
    _allow_code(recipe.config())
    return recipe


def _by_name(value: Any) -> Any:
    """Python may give the classes themselves, or callbacks that are made already."""
    if isinstance(value, list | tuple):
        return [_by_name(entry) for entry in value]
    if isinstance(value, Mapping):
        return {key: _by_name(item) if key == "name" else item for key, item in value.items()}
    if isinstance(value, Section):
        return {"name": user_code.register_class(type(value)), **value.model_dump(mode="json")}
    return user_code.register_class(value) if isinstance(value, type) else value


def check_code_reachable(config: Config) -> None:
    """Before other processes are started."""
    for key, name in _code_in(config):
        user_code.check_reachable(key, name)


def _allow_code(config: Config) -> None:
    user_code.allow(name for _, name in _code_in(config))


def _code_in(config: Config) -> list[tuple[str, str]]:
    """Each class's name, after the key that gives it."""
    callbacks = [("callbacks", entry.name) for entry in config.callbacks]
    return [("objective.name", config.objective.name), *callbacks]


def explain_recipe(name: str) -> str:
    from etude.objectives.registry import find_objective

    config = load_recipe(name).config()
    _allow_code(config)
    if config.objective.name == OWN_OBJECTIVE:  # its options depend on the model
        return explain(config, ObjectiveConfig(name=OWN_OBJECTIVE))
    return explain(config, build_options(find_objective(config.objective.name).Options, config))
