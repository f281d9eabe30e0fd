"""Recipes: the built-in ones, users' YAML files, and the `key=value` overrides that follow either."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from glob import iglob
from pathlib import Path
from typing import Any

from etude.config import user_code
from etude.config.fields import Section
from etude.config.rewards import REWARD_KEY, list_reward_functions
from etude.config.schema import Config
from etude.config.settings import (
    DATA_KEYS,
    Settings,
    build_config,
    flatten,
    merge,
    nest,
    to_settings,
    upgrade_settings,
)
from etude.config.yaml_io import YamlError, parse_yaml, read_yaml, to_yaml
from etude.errors import ConfigError, suggest
from etude.utils.files import RECORD_FILE, expand_user, is_run_folder
from etude.utils.urls import is_url

_BUILT_IN = Path(__file__).parent.parent / "recipes"
MAX_EXTENDS_DEPTH = 32  # of files that extend each other
_QUOTED_CHARACTERS = 200
_CODE_KEYS = ("objective.name", "callbacks", "eval.metrics", REWARD_KEY)


@dataclass(frozen=True)
class Recipe:
    """What a user asked for, with their own settings kept apart from Etude's defaults.

    Defaults may improve between releases, so only `typed` identifies a run.
    """

    name: str
    base: str | None  # the built-in recipe at the root of the `extends` chain
    defaults: Settings
    typed: Settings  # what the user set, in recipe files or as overrides
    source: str = ""  # the RECIPE of the command: a built-in one's name, or a file's path

    def with_overrides(self, settings: Mapping[str, Any]) -> "Recipe":
        """Return this recipe with more of the user's settings on top."""
        return replace(self, typed=merge(self.typed, settings))

    def config(self) -> Config:
        """Validate the user's settings over the defaults, and return them as an unresolved config."""
        return build_config(merge(self.defaults, self.typed))


def built_in_recipes() -> dict[str, str]:
    """Return the name of each built-in recipe with its summary, the first line of its file."""
    return {
        path.stem: path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
        for path in sorted(_BUILT_IN.glob("*.yaml"))
    }


def load_recipe(name: str | Path) -> Recipe:
    """Load a built-in recipe by its name, or a YAML file with all that it extends."""
    return replace(_load(str(name), Path(), ()), source=str(name))


def read_recipe(name: str, settings: Mapping[str, Any]) -> Recipe:
    """Load a command's RECIPE with its overrides, and allow the user's code that they name.

    It is validated at once, so that a typing mistake does not wait for PyTorch to be imported. A run's own
    `config.yaml` means that run, wherever it is now.
    """
    recipe = load_recipe(name)
    path = Path(name)
    if path.name == "config.yaml" and is_run_folder(path.parent):
        recipe = recipe.with_overrides({"out": path.parent} | find_moved_data(recipe.config(), path.parent))
    settings = _with_best_by_as_metric(settings)
    named = {key: _to_class_names(value) if key in _CODE_KEYS else value for key, value in settings.items()}
    recipe = recipe.with_overrides(named)
    allow_user_code(recipe.config())
    return recipe


def check_code_reachable(config: Config) -> None:
    """Raise unless new processes could import the user's classes that the config names."""
    for key, name in _user_classes(config):
        user_code.check_reachable(key, name)


def allow_user_code(config: Config) -> None:
    """Let this process run the files that the config names: its objective, callbacks, rewards and metrics."""
    user_code.allow(name for _, name in _user_classes(config))


def read_config(path: Path) -> Config:
    """Read the config that a run or a checkpoint stored."""
    return _validate_file(path, upgrade_settings(_read_settings(path)))


def config_yaml(config: Config) -> str:
    """Return the text of a run's `config.yaml`."""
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
    if path.name == "config.yaml" and (path.parent / RECORD_FILE).is_file():  # a run's or a checkpoint's
        settings = upgrade_settings(settings, fill=False)
    parent = settings.pop("extends", None)
    recipe = Recipe(name, None, {}, {})
    if isinstance(parent, list):
        raise ConfigError(f"{path}: extends takes one recipe, which may extend another.")
    if parent is not None:
        recipe = _load(str(parent), path.parent, (*extending, path.resolve()))
    _validate_file(path, settings)
    return replace(recipe.with_overrides(settings), name=path.stem)


def _validate_file(path: Path, settings: Settings) -> Config:
    try:
        return build_config(settings)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def _read_settings(path: Path) -> Settings:
    tree = read_yaml(path)
    if not isinstance(tree, dict | None):
        raise ConfigError(f"{path} is not a recipe: it should hold keys, such as `extends: gpt`.")
    return flatten(tree or {})


def parse_overrides(words: Iterable[str]) -> Settings:
    """Parse the `key=value` words of a command line."""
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
    """Parse a list or a mapping. Scalars stay strings, so `out=007` and `*.txt` mean what they say."""
    if text in ("null", "None"):
        return None
    is_bracketed = text.startswith(("[", "{")) and text.endswith(("]", "}"))
    if not is_bracketed or key.endswith((".pattern", ".system")):  # which may well be in braces and brackets
        return text
    if os.path.exists(text):  # noqa: PTH110  Path's own raises for a name that is too long
        return text
    try:
        return parse_yaml(text, as_typed=True)
    except YamlError as error:
        typed = text if len(text) <= _QUOTED_CHARACTERS else f"{text[:_QUOTED_CHARACTERS]}..."
        raise ConfigError(
            f"{key}={typed}: not a valid list: {error}. Write it like [a.txt, '*.md'] or "
            "[{path: a.txt, weight: 2}, {path: b.txt, weight: 1}]."
        ) from None


def find_moved_data(config: Config, run: Path) -> Settings:
    """Return new values for the data keys whose files have moved together with the run.

    A stored config has absolute paths. A file that is gone is looked for at the same place relative to `run`
    that it had relative to `out`.
    """

    def relocate(path: str) -> str:
        if not config.out or is_url(path) or _exists(path):
            return path
        try:
            beside = os.path.normpath(run.absolute() / os.path.relpath(path, config.out))
        except ValueError:  # they were on two drives
            return path
        return beside if _exists(beside) else path

    moved: Settings = {}
    for key in DATA_KEYS:
        sources = getattr(config.data, key.removeprefix("data."))
        if isinstance(sources, list):
            now = [source.model_copy(update={"path": relocate(source.path)}) for source in sources]
            if now != sources:
                moved[key] = [source.model_dump() for source in now]
    return moved


def _exists(path: str) -> bool:
    """Return whether the path names a file, a folder, a token store or a glob with a match."""
    return Path(path).exists() or Path(f"{path}.idx").exists() or any(iglob(path, recursive=True))  # noqa: PTH207


def _with_best_by_as_metric(settings: Mapping[str, Any]) -> Mapping[str, Any]:
    """Make a function that is given as `eval.best_by` one of `eval.metrics`, and choose by its name."""
    function, metrics = settings.get("eval.best_by"), settings.get("eval.metrics") or []
    if not callable(function):
        return settings
    metrics = list(dict.fromkeys([*(metrics if isinstance(metrics, list | tuple) else [metrics]), function]))
    return {**settings, "eval.best_by": getattr(function, "__name__", ""), "eval.metrics": metrics}


def _to_class_names(value: Any) -> Any:
    """Replace classes, functions and callback objects, which Python callers may give, by their names."""
    if isinstance(value, list | tuple):
        named = (entry.get("name") if isinstance(entry, Mapping) else entry for entry in value)
        code = [each for each in named if callable(each) and not isinstance(each, Section)]
        user_code.refuse_namesakes(list(map(user_code.register, code)), code)
        return [_to_class_names(entry) for entry in value]
    if isinstance(value, Mapping):
        return {key: _to_class_names(item) if key == "name" else item for key, item in value.items()}
    if isinstance(value, Section):
        return {"name": user_code.register(type(value)), **value.model_dump(mode="json")}
    return user_code.register(value) if callable(value) else value


def _user_classes(config: Config) -> list[tuple[str, str]]:
    """Return the key and the name of the objective, and of each callback, reward function and metric."""
    callbacks = [("callbacks", entry.name) for entry in config.callbacks]
    in_phases = (flatten(phase).get(REWARD_KEY) for phase in config.phases or ())
    given = config.objective.model_dump().get("reward"), *in_phases
    rewards = [(REWARD_KEY, name) for value in given for name in list_reward_functions(value)]
    metrics = [("eval.metrics", name) for name in config.eval.metrics]
    return [("objective.name", config.objective.name), *callbacks, *rewards, *metrics]
