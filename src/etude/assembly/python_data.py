"""Data that Python callers pass in memory. It is copied into the cache, so that the rest sees only files."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from difflib import get_close_matches
from itertools import chain, islice
from numbers import Number
from typing import Any

from etude.config.recipes import read_recipe
from etude.config.schema import DataConfig, SourceConfig
from etude.config.settings import DATA_KEYS, Settings, flatten
from etude.data.io.cache import Cache
from etude.data.io.python_data import (
    SAMPLED_ENTRIES,
    are_clearly_paths,
    are_texts,
    copy_to_cache,
    has_columns,
    has_splits,
    holds_data,
    is_missing,
    is_unlabelled,
    iter_items,
    read_python_rows,
    reword_copy_paths,
)
from etude.data.io.rows import format_names
from etude.data.io.sources import check_path, list_files
from etude.errors import DataError
from etude.utils.logging import add_rewording, cancellable, confidential, logger, quote_data

_SPLITS = {"data.valid": ("validation", "valid", "val", "dev"), "data.test": ("test",)}
_AS_TEXTS = 'If {} holds texts, and not paths, give it as {{"text": texts}}.'


@contextmanager
def settings_with_files(
    recipe: str, given: Mapping[str, Any], check_cancelled: Callable[[], None] = lambda: None
) -> Iterator[Settings]:
    """Yield the settings by dotted key, with each table in memory replaced by the path of a copy."""
    settings = _flatten_splits(given)
    in_memory = [key for key in DATA_KEYS if holds_data(settings.get(key))]
    if not in_memory:
        yield settings
        return
    others = {key: value for key, value in settings.items() if key not in in_memory}
    config = read_recipe(recipe, others).config()
    from etude.assembly.resolve import is_confidential  # which imports PyTorch

    is_secret = is_confidential(config)
    with DataCopies(config.data, kept=not is_secret) as copies:
        with confidential(is_secret), cancellable(check_cancelled):
            named = {key: copies.sources(settings[key], key) for key in in_memory}
        yield settings | named


class DataCopies(ExitStack):
    """Copies of tables in the cache. Unless they are `kept`, they are deleted when this context exits."""

    def __init__(self, config: DataConfig, kept: bool = False) -> None:
        super().__init__()
        self._cache, self._kept = Cache(config.cache), kept
        self._column = config.text_column if isinstance(config.text_column, str) else "text"

    def sources(self, value: Any, name: str) -> Any:
        """Return the value of a key such as `data.train`, with paths in place of its tables.

        What is neither data nor paths is left for the config to refuse.
        """
        if _is_source(value):
            return {key: self.sources(item, name) if key == "path" else item for key, item in value.items()}
        if isinstance(value, SourceConfig) or not holds_data(value):
            return value
        head, value = _peek(value, name)
        if head is not None and _lists_sources(head):
            _check_meant_as_paths(head, name)
            return [
                entry if isinstance(entry, str) else self.sources(entry, f"{name}[{index}]")
                for index, entry in enumerate(value)
            ]
        return self._copy(value, name)

    def one(self, value: Any, name: str) -> str:
        """Return the path for the argument `name`, which takes one path or one table."""
        if isinstance(value, str | os.PathLike):
            return check_path(value, name)
        head, value = _peek(value, name)
        if head and _lists_sources(head):
            raise DataError(
                f"{name} takes one file, folder, glob or table, but looks like a list of them.\n"
                + _AS_TEXTS.format(name)
            )
        return self._copy(value, name)

    def _copy(self, data: Any, name: str) -> str:
        rows = read_python_rows(data, name, self._column)
        path = self.enter_context(copy_to_cache(rows, name, self._cache, self._kept))
        add_rewording(
            lambda text: reword_copy_paths(text.replace(f"is now {path}", "is now other rows"), path, name)
        )
        return str(path)


def _flatten_splits(given: Mapping[str, Any]) -> Settings:
    """Flatten settings in which a `DatasetDict` may be the data, and fills the splits that are unset."""
    if has_splits(given.get("data")):
        given = {**given, "data": {"train": given["data"]}}
    settings = flatten(given)
    splits: Any = settings.get("data.train")
    if not has_splits(splits):
        return settings
    if "train" not in splits:
        raise DataError(
            f"data.train has no split 'train', but {format_names(list(map(str, splits)))}. Give one."
        )
    settings["data.train"], used = splits["train"], ["train"]
    for key, names in _SPLITS.items():
        usable = [name for name in names if name in splits and not is_unlabelled(splits[name])]
        if usable and key not in settings:
            settings[key] = splits[usable[0]]
            used.append(usable[0])
    if unused := [str(name) for name in splits if name not in used]:
        logger.info(f"Taking the splits {format_names(used)}, and not {format_names(unused)}")
    return settings


def _peek(value: Any, name: str) -> tuple[list[Any] | None, Any]:
    """Return the first entries (None for a table), and the value with none used up, even if a generator."""
    if has_columns(value) or isinstance(value, Mapping):
        return None, value
    entries = iter_items(value, name)
    head = list(islice(entries, SAMPLED_ENTRIES))
    return head, chain(head, entries)


def _is_source(value: Any) -> bool:
    """Return whether this is `{path, weight, name}`, even with a key mistyped, and not a row or a table."""
    if not isinstance(value, Mapping):
        return False
    meant = [get_close_matches(str(key), SourceConfig.model_fields, n=1, cutoff=0.75) for key in value]
    return all(meant) and (["path"] in meant or ["weight"] in meant)


def _lists_sources(head: list[Any]) -> bool:
    """Return whether a list that begins with these entries holds sources of data, and not rows."""
    if any(isinstance(e, os.PathLike | SourceConfig) or _is_source(e) or has_columns(e) for e in head):
        return True
    entries = [entry for entry in head if not is_missing(entry)]
    if not all(isinstance(entry, str | Number) for entry in entries):
        return False
    return not head or (bool(entries) and not are_texts(list(map(str, entries))))


def _check_meant_as_paths(head: list[Any], name: str) -> None:
    names = [str(entry) for entry in head if isinstance(entry, str | Number) and not is_missing(entry)]
    if names and len(names) == sum(not is_missing(entry) for entry in head) and not are_clearly_paths(names):
        try:
            list_files(SourceConfig(path=check_path(names[0], name) or ".").path, name)
        except DataError as error:
            raise DataError(f"{quote_data(str(error))}\n{_AS_TEXTS.format(name)}") from None
