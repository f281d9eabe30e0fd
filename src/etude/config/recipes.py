"""Recipes: built-in ones by name, and users' YAML files.

`key=value` words from the command line.

A stored config names whole paths, and its project may since have moved.
"""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from glob import iglob
from pathlib import Path
from typing import Any

from etude.config.schema import Config
from etude.config.settings import DATA_KEYS, Settings, build_config, flatten, merge, nest, to_settings
from etude.config.stored import upgrade_settings
from etude.config.yaml_io import YamlError, parse_yaml, read_yaml, to_yaml
from etude.errors import ConfigError, suggest
from etude.utils.files import expand_user
from etude.utils.urls import is_url

_BUILT_IN = Path(__file__).parent.parent / "recipes"
MAX_EXTENDS_DEPTH = 32  # of files that extend each other


@dataclass(frozen=True)
class Recipe:
    """What a user asked for, with their own settings kept apart from Etude's defaults.

    Defaults may improve between releases, so only `typed` identifies a run.
    """

    name: str
    base: str | None  # the built-in recipe at the root of the `extends` chain
    defaults: Settings
    typed: Settings

    def with_overrides(self, settings: Mapping[str, Any]) -> "Recipe":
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
    return _config_in(path, upgrade_settings(_read_settings(path)))


def config_yaml(config: Config) -> str:
    return to_yaml(nest(to_settings(config)))


def _load(name: str, folder: Path, extending: tuple[Path, ...]) -> Recipe:
    if name in built_in_recipes():
        return Recipe(name, name, _read_settings(_BUILT_IN / f"{name}.yaml"), {})
    path = folder / expand_user(name)
    if not os.path.isfile(path):  # noqa: PTH113  Path's raises for a name that is too long
        where = f"{extending[-1]}: " if extending else ""
        hint = suggest(name, built_in_recipes())
        raise ConfigError(f"{where}{name} is neither a built-in recipe nor a YAML file. {hint}")
    if path.resolve() in extending:
        raise ConfigError(f"{path} extends itself.")
    if len(extending) == MAX_EXTENDS_DEPTH:
        raise ConfigError(
            f"{extending[0]}: extends leads through more than the limit of {MAX_EXTENDS_DEPTH} files."
        )
    settings = _read_settings(path)
    parent = settings.pop("extends", None)
    recipe = Recipe(name, None, {}, {})
    if isinstance(parent, list):
        raise ConfigError(f"{path}: extends takes one recipe, which may extend another.")
    if parent is not None:
        recipe = _load(str(parent), path.parent, (*extending, path.resolve()))
    _config_in(path, settings)
    return replace(recipe.with_overrides(settings), name=path.stem)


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


_QUOTED_CHARACTERS = 200


def parse_overrides(words: Iterable[str]) -> Settings:
    settings: Settings = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not equals or not key:
            raise ConfigError(
                f"Expected key=value but got {word!r}. Data is given as data.train=PATH; "
                "quote a glob, or a value with spaces."
            )
        if re.search(r"[\ud800-\udfff]", word):  # how Python passes on bytes that it cannot decode
            raise ConfigError(f"{word!a} is not UTF-8 text. Rename the file, or use a UTF-8 locale.")
        settings |= flatten({key.strip(): _parse_value(key, text)})
    return settings


def _parse_value(key: str, text: str) -> Any:
    """Scalars stay strings until the schema reads them, so `out=007` and `*.txt` mean what they say."""
    if text in ("null", "None"):
        return None
    if key.endswith(".pattern"):  # which may well begin with a brace and end with a bracket
        return text
    if not (text.startswith(("[", "{")) and text.endswith(("]", "}"))):
        return text
    if os.path.exists(text):  # noqa: PTH110  Path's own raises for a name that is too long
        return text
    try:
        return parse_yaml(text, as_typed=True)
    except YamlError as error:
        typed = text[:_QUOTED_CHARACTERS] + "..." * (len(text) > _QUOTED_CHARACTERS)
        raise ConfigError(
            f"{key}={typed}: not a valid list: {error}. Write it like [a.txt, '*.md'] or "
            "[{path: a.txt, weight: 2}, {path: b.txt, weight: 1}]."
        ) from None


def find_moved_data(config: Config, run: Path) -> Settings:
    """The data keys whose files are gone from their place, and lie beside `run` as they did beside `out`."""

    def followed(path: str) -> str:
        if not config.out or is_url(path) or _is_there(path):
            return path
        try:
            beside = os.path.normpath(run.absolute() / os.path.relpath(path, config.out))
        except ValueError:  # they were on two drives
            return path
        return beside if _is_there(beside) else path

    moved: Settings = {}
    for key in DATA_KEYS:
        if isinstance(sources := getattr(config.data, key.removeprefix("data.")), list):
            now = [source.model_copy(update={"path": followed(source.path)}) for source in sources]
            moved |= {key: [source.model_dump() for source in now]} if now != sources else {}
    return moved


def _is_there(path: str) -> bool:
    """As a file, a folder, a token store or a glob."""
    return Path(path).exists() or Path(f"{path}.idx").exists() or any(iglob(path, recursive=True))  # noqa: PTH207
