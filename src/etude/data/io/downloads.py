"""Downloading data at a URL into the cache, under its own file names, so that no reader knows the difference.

Each version of a remote file is fetched once. A folder, a glob or a token store is a tree of links to those
files, which are chosen as they would be on a disk.
"""

import os
import posixpath
import re
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import Context, copy_context
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path, PurePosixPath
from typing import NamedTuple, TypeVar
from urllib.parse import quote, unquote

from etude.data.io.cache import Cache
from etude.errors import DataError
from etude.utils.files import (
    CACHE_TAG,
    RECORD_FILE,
    display_path,
    file_digest,
    read_json,
    value_digest,
    write_json,
)
from etude.utils.logging import logger, report_progress
from etude.utils.remote_fs import (
    AccessDeniedError,
    Info,
    NotFoundError,
    RemoteError,
    RemoteFS,
    UnreachableError,
    is_plain_name,
)
from etude.utils.urls import is_url, restore_credentials, split_url, strip_credentials

GLOB_CHARS = re.compile(r"[*?\[]")
STORE_SUFFIXES = (".bin", ".idx")  # of a token store
_BESIDE_A_STORE = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
# What a store may say that changes with an object's content, the most telling first.
_TAGS = ("etag", "blob_id", "xet_hash", "md5hash", "content-md5", "crc", "sha", "generation")
_TIMES = ("mtime", "lastmodified", "last-modified", "last_modified", "updated", "modify", "created")

Item = TypeVar("Item")
Result = TypeVar("Result")

_THREADS = 8
_Host = tuple[str, str, str]  # a URL's scheme and login, its host or bucket, and its query
_ENTRY = re.compile(r"[0-9a-f]{32}")

_origins: dict[str, tuple[Path, str]] = {}  # by the name of a cache entry: a folder in it, and its URL


class _RemoteFile(NamedTuple):
    """A file in a remote store."""

    path: str  # in its store
    size: int | None
    version: str | None


class _Listing(NamedTuple):
    """The files in the folder that a URL names, or in its last folder before a name or a pattern."""

    objects: dict[str, _RemoteFile]  # by name within the folder
    rest: str  # of the URL, after the folder


class _NothingThere(DataError):
    """The store answered, and has no such file."""


@dataclass
class _Downloads:
    """One command's downloads. A store is asked about a URL once, so all readers see the same data."""

    # Downloads are reported in the command's own log scope, even where their reader is silenced.
    context: Context = field(default_factory=copy_context)
    cache: Cache | None = None
    fetched: dict[str, Path] = field(default_factory=dict)
    stores: dict[_Host, RemoteFS] = field(default_factory=dict)
    outages: dict[_Host, UnreachableError] = field(default_factory=dict)
    warned: set[_Host] = field(default_factory=set)
    lock: threading.Lock = field(default_factory=threading.Lock)


_commands = [_Downloads()]


@contextmanager
def download_scope() -> Iterator[None]:
    """Give the block, which is one command, its own record of what was downloaded."""
    command = _Downloads()
    _commands.append(command)
    try:
        yield
    finally:
        _commands[:] = [each for each in _commands if each is not command]


def set_download_cache(cache: Cache, report_here: bool = False) -> None:
    """Download into `cache` for the rest of the command, since some readers have no config to find it by.

    With `report_here`, downloads also report in the current log scope from now on.
    """
    command = _commands[-1]
    command.cache = cache
    if report_here:
        command.context = copy_context()


def command_cache() -> Cache:
    """Return the running command's cache: that of its `data.cache`, if it has a config."""
    return _commands[-1].cache or Cache()


def to_local_path(place: str, key: str) -> Path:
    """Return a path as it is, or download a URL and return the copy. `key` names it in messages."""
    if not is_url(place):
        return Path(place)
    command, url = _commands[-1], strip_credentials(place)
    if url not in command.fetched:
        command.fetched[url] = _fetch(url, key, command)
    return command.fetched[url]


def fetch_optional(url: str, key: str) -> Path | None:
    """Download a file, or return None if it is absent. That is cached too, for when the store is down."""
    cache = command_cache()
    marker = cache.folder / "missing" / value_digest(strip_credentials(url))[:32]
    try:
        path = to_local_path(url, key)
    except _NothingThere:
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()
    except DataError:
        if not marker.exists():
            raise
    else:
        marker.unlink(missing_ok=True)
        return path
    return None


def resolve_url(path: Path, name: str) -> str | None:
    """Return the URL that `name` means inside the file at `path`, if that file was downloaded."""
    origin = next(filter(None, map(_origins.get, path.parts)), None)
    if not origin or Path(name).is_absolute():
        return None
    head, folder, tail = split_url(origin[1])
    inner = path.parent.relative_to(origin[0]).as_posix() + "/" + name
    top, _, within = folder.partition("/")  # no number of dots leads to another host or bucket
    inner = quote(inner) if head.startswith("http") else inner
    within = posixpath.normpath(f"/{within}/{inner}".replace("//", "/"))
    return head + (top + within if folder else within[1:]) + tail


def restore_urls(text: str) -> str:
    """Replace the path of each downloaded file in a message with its URL."""
    for folder, url in filter(None, map(_origins.get, set(_ENTRY.findall(text)))):
        head, path, _ = split_url(strip_credentials(url))
        text = text.replace(str(folder), head + path).replace(display_path(folder), head + path)
    return text


def fetch_each(work: Callable[[Item], Result], items: Sequence[Item], task: str) -> list[Result]:
    """Map over items with several threads however few the cores, since they wait for the network."""
    if len(items) < 2:
        return list(map(work, items))
    results: list[Result] = []
    with ThreadPoolExecutor(_THREADS) as pool:
        for start in range(0, len(items), 32 * _THREADS):
            for result in pool.map(work, items[start : start + 32 * _THREADS]):
                results.append(result)
                _commands[-1].context.copy().run(report_progress, task, len(results), len(items))
    return results


def _fetch(url: str, key: str, command: _Downloads) -> Path:
    """Download what is at a URL. If the store fails to list it, fall back on the last copy."""
    cache = command.cache or Cache()
    head, path, tail = split_url(restore_credentials(url))
    host, last = (head, path.partition("/")[0], tail), cache.folder / "addresses" / value_digest(url)[:32]
    try:
        if outage := command.outages.get(host):  # or each of its recordings would wait in turn
            raise UnreachableError(str(outage))
        store = _connect(url, host, command)
        listing = _list_remote(store)
    except NotFoundError as error:
        raise _NothingThere(f"{key}: {error}") from None
    except RemoteError as error:
        if isinstance(error, UnreachableError):
            command.outages[host] = error
        copy = _last_copy(last, cache)
        if not copy:
            raise DataError(f"{key}: {error}") from None
        if host not in command.warned:
            command.warned.add(host)
            command.context.copy().run(logger.warning, f"{key}: {error} Going on with the copy in the cache.")
        folder, rest = copy
    else:
        try:
            folder, rest = _fetch_folder(store, listing, cache), listing.rest
        except RemoteError as error:
            raise DataError(f"{key}: {error}") from None
        if _last_copy(last, cache) != (folder, rest):
            last.parent.mkdir(exist_ok=True)
            with suppress(FileNotFoundError, PermissionError):  # another process is writing the same
                write_json(last, {"folder": folder.relative_to(cache.folder).as_posix(), "rest": rest})
    _origins[folder.parent.name] = folder, head + _strip_rest(path, rest) + tail
    return folder / rest


def _connect(url: str, host: _Host, command: _Downloads) -> RemoteFS:
    """Return the store for a URL. One connection serves all the recordings that a table names."""
    with command.lock:
        if host not in command.stores:
            command.stores[host] = RemoteFS(url)
        return command.stores[host].at(url)


def _last_copy(record: Path, cache: Cache) -> tuple[Path, str] | None:
    with suppress(DataError):
        last = read_json(record, DataError)
        folder = cache.folder / last["folder"]
        if folder.is_dir():
            return folder, last["rest"]
    return None


def _strip_rest(path: str, rest: str) -> str:
    parts = path.rstrip("/").split("/")
    return "/".join(parts[: len(parts) - len(PurePosixPath(rest).parts)])


def _fetch_folder(store: RemoteFS, listing: _Listing, cache: Cache) -> Path:
    """Download a listing and return its folder, which keeps its own name since that may be a label."""
    head, path, tail = split_url(store.url)
    folder = _strip_rest(path, listing.rest)

    def copy(name: str) -> Path:
        parts = head, f"{folder}/{name}", tail
        return _fetch_file(store, listing.objects[name], parts, posixpath.basename(name), cache)

    names = sorted(listing.objects)
    copies = dict(zip(names, fetch_each(copy, names, f"Fetching {store.url}"), strict=True))
    if names == [listing.rest]:
        return copies[listing.rest].parent

    def link(entry: Path) -> None:
        for name, original in copies.items():
            _link(entry / _last_name(folder) / name, original)

    versions = {name: original.parents[1].name for name, original in copies.items()}
    return cache.entry("folders", [head, folder, versions], link) / _last_name(folder)


def _link(place: Path, original: Path) -> None:
    """Make a symbolic link, else a hard one, else a copy. Windows and some file systems refuse links."""
    place.parent.mkdir(parents=True, exist_ok=True)
    try:
        place.symlink_to(os.path.relpath(original, place.parent))
    except OSError:
        try:
            place.hardlink_to(original)
        except OSError:
            shutil.copyfile(original, place)


def _fetch_file(
    store: RemoteFS, remote: _RemoteFile, url: tuple[str, str, str], name: str, cache: Cache
) -> Path:
    inner = Path(_last_name(url[1].rpartition("/")[0]), name)

    def fetch(entry: Path) -> None:
        store.download(remote.path, entry / inner)
        if remote.size not in (None, (entry / inner).stat().st_size):
            raise UnreachableError(f"{''.join(url)} was cut short, or changed, while it was fetched.")

    if remote.version is not None:
        return cache.entry("objects", [url, remote.size, remote.version], fetch) / inner
    # Only its content can tell whether it has changed.
    with cache.scratch() as scratch:
        fetch(scratch)
        digest, folder = file_digest(scratch / inner), scratch / inner.parent

        return cache.entry("objects", [url, digest], lambda to: folder.rename(to / folder.name)) / inner


def _last_name(folder: str) -> str:
    name = folder.rpartition("/")[2]
    return name if is_plain_name(name) else "data"


def _list_remote(store: RemoteFS) -> _Listing:
    """List the files that the store's URL comes to."""
    query = split_url(store.path)[2] if store.on_web else ""
    path = store.path.removesuffix(query)
    folder, _, name = path.rpartition("/")
    info: Info = {"type": "directory"} if store.on_web and not name else {}
    try:
        info = info or store.info(store.path)
    except NotFoundError:
        if GLOB_CHARS.search(path):
            return _list_matches(store, path)
        beside = _token_store_files(store, folder, [f"{name}.idx"], query)
        if f"{name}.idx" not in beside:
            raise
        return _Listing(beside, name)
    if info["type"] == "directory":
        found = _visible(store.below(path), store)
        return _Listing(_to_remote_files(store, path, found), "")
    local_name = _local_name(store, name)
    if not is_plain_name(local_name):
        raise DataError(f"{store.url} does not end in a file's name.")
    files = _token_store_files(store, folder, [name], query) | {local_name: _to_remote_file(store.path, info)}
    return _Listing(files, local_name)


def _list_matches(store: RemoteFS, path: str) -> _Listing:
    from fsspec.utils import glob_translate

    folder = GLOB_CHARS.split(path)[0].rpartition("/")[0]
    pattern = path.removeprefix(folder).strip("/")
    parts, matches = pattern.split("/"), re.compile(glob_translate(pattern)).match

    def leads_to_matches(name: str) -> bool:
        depth = name.count("/") + 1
        return depth < len(parts) and bool(re.match(glob_translate("/".join(parts[:depth])), name))

    found = store.below(folder) if "**" in pattern else store.walk(folder, leads_to_matches)
    for name in [name for name, info in found.items() if info["type"] == "directory" and matches(name)]:
        found |= {f"{name}/{inner}": info for inner, info in store.below(_join(folder, name)).items()}
    chosen = {
        name: info
        for name, info in _visible(found, store).items()
        if matches(name) or any(matches(str(parent)) for parent in PurePosixPath(name).parents[:-1])
    }
    objects = _to_remote_files(store, folder, chosen)
    return _Listing(_token_store_files(store, folder, list(chosen), "") | objects, pattern)


def _visible(found: dict[str, Info], store: RemoteFS) -> dict[str, Info]:
    """Leave out hidden files, Etude's own folders, and the card of a data set on the hub."""
    paths = {name: PurePosixPath(name) for name, info in found.items() if info["type"] != "directory"}
    outputs = {path.parent for path in paths.values() if path.name in (RECORD_FILE, CACHE_TAG)}
    return {
        name: found[name]
        for name, path in paths.items()
        if is_plain_name(_local_name(store, name))
        and not any(part.startswith(".") for part in path.parts)
        and outputs.isdisjoint(path.parents[:-1])
        and (store.protocol, name) != ("hf", "README.md")
    }


def _to_remote_files(store: RemoteFS, folder: str, found: dict[str, Info]) -> dict[str, _RemoteFile]:
    if not found:
        raise NotFoundError(f"nothing found at {store.url}.")
    paths = {name: _join(folder, name) for name in found}
    return {  # a page of links says nothing about the files
        _local_name(store, name): _to_remote_file(path, store.info(path) if store.on_web else found[name])
        for name, path in paths.items()
    }


def _token_store_files(store: RemoteFS, folder: str, names: list[str], query: str) -> dict[str, _RemoteFile]:
    """List both files of each token store among `names`, and the tokenizer beside it."""
    stores = [path for path in map(PurePosixPath, names) if path.suffix in STORE_SUFFIXES]
    needed = {path.with_suffix(suffix) for path in stores for suffix in STORE_SUFFIXES}
    needed |= {path.with_name(name) for path in stores for name in _BESIDE_A_STORE}
    objects = {}
    for name in sorted(map(str, needed)):
        path = _join(folder, name) + query
        with suppress(NotFoundError, AccessDeniedError):  # as some stores answer for what is not there
            objects[_local_name(store, name)] = _to_remote_file(path, store.info(path))
    return objects


def _to_remote_file(path: str, info: Info) -> _RemoteFile:
    fields = {key.lower(): value for key, value in info.items()}
    tag = next((fields[key] for key in (*_TAGS, *_TIMES) if fields.get(key)), None)
    tag = tag.timestamp() if isinstance(tag, datetime) else tag  # a listing may spell either differently
    return _RemoteFile(path, info.get("size"), str(tag).strip('"') if tag else None)


def _local_name(store: RemoteFS, name: str) -> str:
    return unquote(name) if store.on_web else name


def _join(folder: str, name: str) -> str:
    return f"{folder.rstrip('/')}/{name}" if folder else name
