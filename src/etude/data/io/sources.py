"""From the paths a user typed to named lists of files, identified by their content."""

import fnmatch
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from etude.config.arguments import can_be_path
from etude.config.schema import SourceConfig
from etude.data.audio.decoding import is_precomputed, is_recording
from etude.data.io.cache import Cache, is_python_copy
from etude.data.io.downloads import to_local_path
from etude.data.io.tables import is_table
from etude.data.io.text_files import content_suffix, is_binary
from etude.data.text.token_store import store_files
from etude.errors import DataError, suggest
from etude.utils.files import is_output_folder, value_digest
from etude.utils.logging import logger


@dataclass(frozen=True)
class Source:
    name: str
    path: str  # as configured
    weight: float | None
    files: tuple[Path, ...]  # text files, or the prefixes of token stores
    tokenized: bool
    digest: str  # of the content alone: moving or renaming the data changes nothing


def find_sources(
    configs: Sequence[SourceConfig],
    key: str,
    cache: Cache,
    held_out: Collection[Path] = (),
    audio: bool = False,
    encoding: str | None = None,
) -> list[Source]:
    """A file in `held_out` is left out of a folder or glob that has others."""
    sources: list[Source] = []
    for config in configs:
        if audio:
            files, tokenized = find_audio_files(config.path, key)
        else:
            files, tokenized = find_files(config.path, key, encoding)
        if shared := [file for file in files if file.resolve() in held_out]:
            files = tuple(file for file in files if file not in shared) or files
            outcome = "its scores will flatter" if shared[0] in files else "it is not trained on"
            logger.warning(f"{shared[0]} is in {key} and is held-out data too, so {outcome}")
        if tokenized:
            content = [[cache.digest(path) for path in store_files(prefix)] for prefix in files]
        else:
            kinds = ("rows" if is_table(path) else "text" for path in files)
            content = [list(pair) for pair in zip(kinds, cache.digests(files), strict=True)]
        name = _name(config, {source.name for source in sources})
        sources.append(Source(name, config.path, config.weight, files, tokenized, value_digest(content)))
    unweighted = [source.path for source in sources if source.weight is None]
    if 0 < len(unweighted) < len(sources):
        raise DataError(f"{key}: {unweighted[0]} has no weight. Give one to every source, or to none.")
    return sources


def check_path(given: str | os.PathLike[str], key: str) -> str:
    if not can_be_path(place := os.fsdecode(given)):
        raise DataError(f"{key} should be a path, but no file can have such a name. A text goes in a list.")
    return place


def list_files(pattern: str, key: str) -> list[Path]:
    """All that a file, folder, glob or address comes to, but for hidden files and Etude's own."""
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
        raise DataError(f"{key}: nothing found at {pattern}. {hint if hint.endswith('?') else ''}".strip())
    return list(dict.fromkeys(files))


def find_audio_files(pattern: str, key: str) -> tuple[tuple[Path, ...], bool]:
    """The recordings; failing those, precomputed features; failing those, tables that name either."""
    found = list_files(pattern, key)
    if described := tuple(file for file in found if file.stem == "metadata" and is_table(file)):
        return described, False  # as the `datasets` library lays a folder out
    kinds = (is_recording, is_precomputed, is_table, lambda file: to_local_path(pattern, key).is_file())
    if not (files := next(filter(None, (tuple(filter(kind, found)) for kind in kinds)), ())):
        raise DataError(f"{key}: {pattern} holds no recordings, .npy files or tables.")
    if left_out := sorted(set(found) - set(files)):
        logger.warning(f"{key}: left out {len(left_out):,} file(s) of another kind, such as {left_out[0]}")
    return files, False


def find_files(pattern: str, key: str, encoding: str | None = None) -> tuple[tuple[Path, ...], bool]:
    """The text files and tables at `pattern`, or its token stores; and whether they are token stores."""
    path = to_local_path(check_path(pattern, key), key)
    if path.is_file() and not _store_prefix(path):
        return (path,), False
    if prefix := _store_prefix(path):
        return (prefix,), True
    found = list_files(pattern, key)
    prefixes = {
        file: prefix for file in found if (prefix := _store_prefix(file)) and store_files(prefix)[0].exists()
    }
    stores = tuple(dict.fromkeys(prefixes.values()))
    others = [file for file in found if file not in prefixes]
    files = stores or tuple(file for file in others if _holds_text(file, encoding))
    if not files:
        hint = " Recordings are for tera, mockingjay and classify." * any(map(is_recording, found))
        raise DataError(f"{key}: {pattern} holds no text, table or token store.{hint}")
    if left_out := sorted(set(others) - set(files)):
        kind = "token stores" if stores else "text"
        logger.warning(f"{key}: left out {len(left_out)} file(s) that are not {kind}, such as {left_out[0]}")
    return files, bool(stores)


def _holds_text(path: Path, encoding: str | None) -> bool:
    """A file that is named as text counts whatever its bytes, so that reading it says what is wrong."""
    return is_table(path) or content_suffix(path) == ".txt" or not is_binary(path, encoding)


def _glob(path: Path) -> list[Path]:
    # The part that exists is taken literally: the working directory may have brackets in its name.
    if (root := next(filter(Path.exists, path.parents), None)) is None:  # a drive that is not there
        return []
    return _in_order(_matches(root, path.relative_to(root).parts, ()))


def _matches(folder: Path, parts: Sequence[str], entered: tuple[Path, ...]) -> Iterator[Path]:
    """As `glob.glob`, which would take a folder that it cannot read for an empty one.

    `entered` has the folders that `**` has gone through, since links may form a loop.
    """
    if not parts:
        yield folder
    elif folder.is_dir() and parts[0] == "**":
        if folder.resolve() not in entered:
            yield from _matches(folder, parts[1:], ())
            for entry in _named(folder, "*"):
                yield from _matches(entry, parts, (*entered, folder.resolve()))
    elif folder.is_dir():
        for entry in _named(folder, parts[0]):
            yield from _matches(entry, parts[1:], ())


def _named(folder: Path, pattern: str) -> list[Path]:
    """The entries that one part of a glob matches. Only one that starts with a dot matches hidden ones."""
    if re.search(r"[*?\[]", pattern):
        names = fnmatch.filter((entry.name for entry in folder.iterdir()), pattern)
        entries = [folder / name for name in names if pattern.startswith(".") or not name.startswith(".")]
    else:
        entries = [folder / pattern] if (folder / pattern).exists() else []
    return [entry for entry in entries if not is_output_folder(entry)]


def _in_order(paths: Iterable[Path]) -> list[Path]:
    """Windows' own ignores case, which would make one folder other data there."""
    return sorted(paths, key=lambda path: path.parts)


def _walk(path: Path, visited: set[Path]) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    elif path.resolve() not in visited:  # links may form a loop
        visited.add(path.resolve())
        for entry in _in_order(path.iterdir()):
            if not entry.name.startswith((".", "~$")) and not is_output_folder(entry):
                yield from _walk(entry, visited)


def _store_prefix(path: Path) -> Path | None:
    """Megatron names a store by its prefix; either of its files will do too."""
    if path.suffix in (".bin", ".idx") and path.with_suffix(".idx").is_file():
        return path.with_suffix("")
    return path if not path.exists() and store_files(path)[1].is_file() else None


def _name(config: SourceConfig, taken: set[str]) -> str:
    """A short name that is safe in a folder name and in a metric's key."""
    literal = [part for part in Path(config.path).parts if not re.search(r"[*?]", part)]
    stem = config.name or literal[-1].partition(".")[0]
    name = re.sub(r"[^\w-]+", "-", stem).strip("-")[:40] or "data"
    candidates = (name if number == 1 else f"{name}-{number}" for number in range(1, len(taken) + 2))
    return next(candidate for candidate in candidates if candidate not in taken)
