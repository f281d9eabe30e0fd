"""Recipes: built-in ones by name, and users' YAML files."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from etude.config.keys import Settings, build_config, flatten, merge, nest, settings_of
from etude.config.schema import Config
from etude.errors import ConfigError, suggest

_BUILT_IN = Path(__file__).parent.parent / "recipes"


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
    return build_config(_read_settings(path))


def config_yaml(config: Config) -> str:
    return yaml.safe_dump(nest(settings_of(config)), sort_keys=False, allow_unicode=True)


def _load(name: str, folder: Path, extending: tuple[Path, ...]) -> Recipe:
    if name in built_in_recipes():
        return Recipe(name, name, _read_settings(_BUILT_IN / f"{name}.yaml"), {})
    path = folder / Path(name).expanduser()
    if not path.is_file():
        where = f"{extending[-1]}: " if extending else ""
        hint = suggest(name, built_in_recipes())
        raise ConfigError(f"{where}{name} is neither a built-in recipe nor a YAML file. {hint}")
    if path.resolve() in extending:
        raise ConfigError(f"{path} extends itself.")
    settings = _read_settings(path)
    parent = settings.pop("extends", None)
    recipe = Recipe(name, None, {}, {})
    if parent is not None:
        recipe = _load(str(parent), path.parent, (*extending, path.resolve()))
    try:
        build_config(settings)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    return replace(recipe.overridden(settings), name=path.stem)


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, value in node.value:  # PyYAML would silently keep the last
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(None, None, f"{key.value} is given twice", key.start_mark)
                seen.add(key.value)
                if key.value.endswith("label_words") and not isinstance(value, yaml.ScalarNode):
                    _keep_as_typed(value)
        return super().construct_mapping(node, deep)


def _keep_as_typed(words: yaml.Node) -> None:
    """YAML would read `Yes` as true and `01` as 1."""
    for entry in words.value:
        for node in entry if isinstance(entry, tuple) else [entry]:
            if isinstance(node, yaml.ScalarNode):
                node.tag = "tag:yaml.org,2002:str"


def _read_settings(path: Path) -> Settings:
    try:
        tree = yaml.load(path.read_bytes(), Loader=_Loader)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{path}{line}: not valid YAML: {error.problem}.") from None
    except yaml.YAMLError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if not isinstance(tree, dict | None):
        raise ConfigError(f"{path} is not a recipe: it should hold keys, such as `extends: gpt`.")
    return flatten(tree or {})
