"""Resolving a user's paths, globs and URLs into sources: lists of files that are known by their content."""

import fnmatch
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from etude.config.arguments import can_be_path
from etude.config.schema import SourceConfig
from etude.data.audio.decoding import is_precomputed, is_recording
from etude.data.io.cache import Cache, ChangeDetector, is_python_copy
from etude.data.io.downloads import GLOB_CHARS, STORE_SUFFIXES, to_local_path
from etude.data.io.tables import is_table
from etude.data.io.text_files import content_suffix, is_binary
from etude.data.text.token_store import store_files
from etude.errors import DataError, suggest
from etude.utils.files import display_path, is_output_folder, value_digest
from etude.utils.logging import logger


@dataclass(frozen=True)
class Source:
    """One entry of `data.train`, `data.valid` or `data.test`, with its files found and hashed."""

    name: str
    path: str  # as configured
    weight: float | None
    files: tuple[Path, ...]  # text files, or the prefixes of token stores
    tokenized: bool
    contents: list[list[str]]  # of each file, its kind and digest; of each store, its two files' digests
    changes: ChangeDetector  # from before they were hashed

    @cached_property
    def digest(self) -> str:
        """A hash of the content alone: moving or renaming the data changes nothing."""
        return value_digest(self.contents)


def find_sources(
    configs: Sequence[SourceConfig],
    key: str,
    cache: Cache,
    held_out: Collection[Path] = (),
    audio: bool = False,
    encoding: str | None = None,
) -> list[Source]:
    """Find and hash the sources of one `key`. A `held_out` file is left out of a folder with others."""
    found = [_find_source_files(config.path, key, held_out, audio, encoding) for config in configs]
    read = [
        [store_files(file) if tokenized else (file,) for file in files] for files, tokenized in found
    ]  # by source and file
    paths = [path for source in read for own in source for path in own]
    changes = ChangeDetector(paths)
    digests = dict(zip(paths, cache.digests(paths), strict=True))
    sources: list[Source] = []
    for config, (files, tokenized), parts in zip(configs, found, read, strict=True):
        contents = [[digests[path] for path in own] for own in parts]
        if not tokenized:
            kinds = ("rows" if is_table(path) else "text" for path in files)
            contents = [[kind, *own] for kind, own in zip(kinds, contents, strict=True)]
        name = _unique_name(config, {source.name for source in sources})
        sources.append(Source(name, config.path, config.weight, files, tokenized, contents, changes))
    unweighted = [source.path for source in sources if source.weight is None]
    if 0 < len(unweighted) < len(sources):
        raise DataError(f"{key}: {unweighted[0]} has no weight. Give one to every source, or to none.")
    return sources


def _find_source_files(
    pattern: str, key: str, held_out: Collection[Path], audio: bool, encoding: str | None
) -> tuple[tuple[Path, ...], bool]:
    files, tokenized = find_audio_files(pattern, key) if audio else find_files(pattern, key, encoding)
    if shared := [file for file in files if held_out and file.resolve() in held_out]:
        files = tuple(file for file in files if file not in shared) or files
        outcome = "its scores will flatter" if shared[0] in files else "it is not trained on"
        logger.warning(f"{shared[0]} is in {key} and is held-out data too, so {outcome}")
    return files, tokenized


def check_path(given: str | os.PathLike[str], key: str) -> str:
    """Return a path as a string, or raise if no file could have such a name."""
    place = os.fsdecode(given)
    if not can_be_path(place):
        raise DataError(f"{key} should be a path, but no file can have such a name. A text goes in a list.")
    return place


def list_files(pattern: str, key: str) -> list[Path]:
    """Return the files that a path, folder, glob or URL comes to, except hidden ones and Etude's own."""
    path = to_local_path(check_path(pattern, key), key)
    if is_python_copy(path) and not path.exists():
        raise DataError(f"{key} was given from Python, and the cache has no copy of it now. Give it again.")
    try:
        matches = [path] if path.exists() or _store_prefix(path) else _glob(path)
        files = [file for match in matches for file in _walk(match, set())]
    except OSError as error:
        failed = Path(error.filename or path)
        folder = failed if os.path.isdir(failed) else failed.parent  # noqa: PTH112  Path's would raise again
        raise DataError(f"{key}: cannot read the folder {folder}: {error.strerror}.") from None
    if not matches:
        siblings = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
        hint = suggest(path.name, siblings)
        hint = hint if hint.endswith("?") and path.suffix else _point_to_hub(path, hint)
        raise DataError(f"{key}: nothing found at {pattern}. {hint}".strip())
    return list(dict.fromkeys(files))


def _point_to_hub(path: Path, suggestion: str) -> str:
    """Return how to name a data set on the hub, after any near miss here, if the path could be one's name."""
    name, hints = display_path(path.absolute()), [suggestion] if suggestion.endswith("?") else []
    is_file_name = is_table(path) or content_suffix(path) in (".txt", ".md", *STORE_SUFFIXES)
    if re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) and not is_file_name:
        name = name if "/" in name else f"OWNER/{name}"
        hints.append(
            f"A data set on the hub is named by its files, as in 'hf://datasets/{name}/**/train*.parquet'."
        )
    return " ".join(hints)


def find_audio_files(pattern: str, key: str) -> tuple[tuple[Path, ...], bool]:
    """Return the recordings at `pattern`; else precomputed features; else tables that name either."""
    found = list_files(pattern, key)
    if described := tuple(file for file in found if file.stem == "metadata" and is_table(file)):
        return described, False  # as the `datasets` library lays a folder out
    kinds = (is_recording, is_precomputed, is_table, lambda file: to_local_path(pattern, key).is_file())
    files = next(filter(None, (tuple(filter(kind, found)) for kind in kinds)), ())
    if not files:
        raise DataError(f"{key}: {pattern} holds no recordings, .npy files or tables.")
    if left_out := sorted(set(found) - set(files)):
        logger.warning(f"{key}: left out {len(left_out):,} file(s) of another kind, such as {left_out[0]}")
    return files, False


def find_files(pattern: str, key: str, encoding: str | None = None) -> tuple[tuple[Path, ...], bool]:
    """Return the text files and tables at `pattern`, or its token stores; and whether they are stores."""
    path = to_local_path(check_path(pattern, key), key)
    if prefix := _store_prefix(path):
        return (prefix,), True
    if path.is_file():
        return (path,), False
    found = list_files(pattern, key)
    candidates = {file: _store_prefix(file) for file in found}
    prefixes = {file: stem for file, stem in candidates.items() if stem and store_files(stem)[0].exists()}
    stores = tuple(dict.fromkeys(prefixes.values()))
    others = [file for file in found if file not in prefixes]
    files = stores or tuple(file for file in others if _holds_text(file, encoding))
    if not files:
        hint = (
            " Recordings are for tera, mockingjay, classify and transcribe."
            if any(map(is_recording, found))
            else ""
        )
        raise DataError(f"{key}: {pattern} holds no text, table or token store.{hint}")
    if left_out := sorted(set(others) - set(files)):
        kind = "token stores" if stores else "text"
        logger.warning(f"{key}: left out {len(left_out)} file(s) that are not {kind}, such as {left_out[0]}")
    return files, bool(stores)


def _holds_text(path: Path, encoding: str | None) -> bool:
    """Return whether to read a file as text. One that is named so counts, so that reading it says why not."""
    return is_table(path) or content_suffix(path) == ".txt" or not is_binary(path, encoding)


def _glob(path: Path) -> list[Path]:
    # The part that exists is taken literally: the working directory may have brackets in its name.
    root = next(filter(Path.exists, path.parents), None)
    if root is None:  # a drive that is not there
        return []
    return _sort_paths(_glob_parts(root, path.relative_to(root).parts, ()))


def _glob_parts(folder: Path, parts: Sequence[str], entered: tuple[Path, ...]) -> Iterator[Path]:
    """Match as `glob.glob` does, except that it would take an unreadable folder for an empty one.

    `entered` has the folders that `**` has gone through, since links may form a loop.
    """
    if not parts:
        yield folder
    elif folder.is_dir() and parts[0] == "**":
        if folder.resolve() not in entered:
            yield from _glob_parts(folder, parts[1:], ())
            for entry in _glob_entries(folder, "*"):
                yield from _glob_parts(entry, parts, (*entered, folder.resolve()))
    elif folder.is_dir():
        for entry in _glob_entries(folder, parts[0]):
            yield from _glob_parts(entry, parts[1:], ())


def _glob_entries(folder: Path, pattern: str) -> list[Path]:
    """Return the entries that one part of a glob matches. Only a leading dot matches hidden ones."""
    if GLOB_CHARS.search(pattern):
        names = fnmatch.filter((entry.name for entry in folder.iterdir()), pattern)
        entries = [folder / name for name in names if pattern.startswith(".") or not name.startswith(".")]
    else:
        entries = [folder / pattern] if (folder / pattern).exists() else []
    return [entry for entry in entries if not is_output_folder(entry)]


def _sort_paths(paths: Iterable[Path]) -> list[Path]:
    """Sort paths by case too. Windows' own order ignores it, which would make one folder other data there."""
    return sorted(paths, key=lambda path: path.parts)


def _walk(path: Path, visited: set[Path]) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    elif path.resolve() not in visited:  # links may form a loop
        visited.add(path.resolve())
        for entry in _sort_paths(path.iterdir()):
            if not entry.name.startswith((".", "~$")) and not is_output_folder(entry):
                yield from _walk(entry, visited)


def _store_prefix(path: Path) -> Path | None:
    """Return the prefix of the token store that `path` names, by that prefix or by either of its files."""
    if path.suffix in STORE_SUFFIXES and path.with_suffix(".idx").is_file():
        return path.with_suffix("")
    return path if not path.exists() and store_files(path)[1].is_file() else None


def _unique_name(config: SourceConfig, taken: set[str]) -> str:
    """Return a short name for a source, which is safe in a folder's name and in a metric's key."""
    literal = [part for part in Path(config.path).parts if not re.search(r"[*?]", part)]
    stem = config.name or literal[-1].partition(".")[0]
    name = re.sub(r"[^\w-]+", "-", stem).strip("-")[:40] or "data"
    candidates = (name if number == 1 else f"{name}-{number}" for number in range(1, len(taken) + 2))
    return next(candidate for candidate in candidates if candidate not in taken)
