"""Recipes: built-in ones by name, and users' YAML files."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from etude.config.keys import Settings, build_config, flatten, merge, nest, settings_of
from etude.config.schema import Config
from etude.config.upgrades import upgraded
from etude.config.yaml_text import read_yaml, to_yaml
from etude.errors import ConfigError, suggest
from etude.files import expanded

_BUILT_IN = Path(__file__).parent.parent / "recipes"
LONGEST_CHAIN = 32  # of files that extend each other


@dataclass(frozen=True)
class Recipe:
    """What a user asked for, with their own settings kept apart from Etude's defaults.

    Defaults may improve between releases, so only `typed` identifies a run.
    """

    name: str
    base: str | None  # the built-in recipe at the root of the `extends` chain
    defaults: Settings
    typed: Settings

    def overridden(self, settings: Mapping[str, Any]) -> "Recipe":
        return replace(self, typed=merge(self.typed, settings))

    def config(self) -> Config:
        return build_config(merge(self.defaults, self.typed))


def built_in_recipes() -> dict[str, str]:
    """Each name with its summary, which is the first line of its file."""
    return {
        path.stem: path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
        for path in sorted(_BUILT_IN.glob("*.yaml"))
    }


def load_recipe(name: str | Path) -> Recipe:
    return _load(str(name), Path(), ())


def read_config(path: Path) -> Config:
    """Read the config that a run or a checkpoint stored."""
    return _config_in(path, upgraded(_read_settings(path)))


def config_yaml(config: Config) -> str:
    return to_yaml(nest(settings_of(config)))


def _load(name: str, folder: Path, extending: tuple[Path, ...]) -> Recipe:
    if name in built_in_recipes():
        return Recipe(name, name, _read_settings(_BUILT_IN / f"{name}.yaml"), {})
    path = folder / expanded(name)
    if not os.path.isfile(path):  # noqa: PTH113  Path's raises for a name that is too long
        where = f"{extending[-1]}: " if extending else ""
        hint = suggest(name, built_in_recipes())
        raise ConfigError(f"{where}{name} is neither a built-in recipe nor a YAML file. {hint}")
    if path.resolve() in extending:
        raise ConfigError(f"{path} extends itself.")
    if len(extending) == LONGEST_CHAIN:
        raise ConfigError(
            f"{extending[0]}: extends leads through more than the limit of {LONGEST_CHAIN} files."
        )
    settings = _read_settings(path)
    parent = settings.pop("extends", None)
    recipe = Recipe(name, None, {}, {})
    if isinstance(parent, list):
        raise ConfigError(f"{path}: extends takes one recipe, which may extend another.")
    if parent is not None:
        recipe = _load(str(parent), path.parent, (*extending, path.resolve()))
    _config_in(path, settings)
    return replace(recipe.overridden(settings), name=path.stem)


def _config_in(path: Path, settings: Settings) -> Config:
    try:
        return build_config(settings)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def _read_settings(path: Path) -> Settings:
    tree = read_yaml(path)
    if not isinstance(tree, dict | None):
        raise ConfigError(f"{path} is not a recipe: it should hold keys, such as `extends: gpt`.")
    return flatten(tree or {})
