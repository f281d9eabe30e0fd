"""Data at an address, as files in the cache under their own names, so that no reader knows the difference.

Each version of an object is fetched once. A folder, a glob or a token store is a tree of links to those.

The objects that an address comes to, chosen as files on a disk would be.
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

_MAGIC = re.compile(r"[*?\[]")
_STORE_SUFFIXES = (".bin", ".idx")
_BESIDE_A_STORE = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
# What a store may say that changes with an object's content, the most telling first.
_TAGS = ("etag", "blob_id", "xet_hash", "md5hash", "content-md5", "crc", "sha", "generation")
_TIMES = ("mtime", "lastmodified", "last-modified", "last_modified", "updated", "modify", "created")


class _RemoteFile(NamedTuple):
    path: str  # in its store
    size: int | None
    version: str | None


class _Listing(NamedTuple):
    """Of a folder: the one that the address names, or the last one in it before a name or a pattern."""

    objects: dict[str, _RemoteFile]  # by name within the folder
    rest: str  # of the address, after the folder


def _list_remote(store: RemoteFS) -> _Listing:
    query = split_url(store.path)[2] if store.on_web else ""
    path = store.path.removesuffix(query)
    folder, _, name = path.rpartition("/")
    info: Info = {"type": "directory"} if store.on_web and not name else {}
    try:
        info = info or store.info(store.path)
    except NotFoundError:
        if _MAGIC.search(path):
            return _matching(store, path)
        if not (beside := _completing(store, folder, [f"{name}.idx"], query)).get(f"{name}.idx"):
            raise
        return _Listing(beside, name)
    if info["type"] == "directory":
        found = _visible(store.below(path), store)
        return _Listing(_objects(store, path, found), "")
    own = {_local_name(store, name): _object(store.path, info)}
    if not all(map(is_plain_name, own)):
        raise DataError(f"{store.url} does not end in a file's name.")
    return _Listing(_completing(store, folder, [name], query) | own, _local_name(store, name))


def _matching(store: RemoteFS, path: str) -> _Listing:
    from fsspec.utils import glob_translate

    folder = _MAGIC.split(path)[0].rpartition("/")[0]
    pattern = path.removeprefix(folder).strip("/")
    parts, matches = pattern.split("/"), re.compile(glob_translate(pattern)).match

    def leads_to_matches(name: str) -> bool:
        depth = name.count("/") + 1
        return depth < len(parts) and bool(re.match(glob_translate("/".join(parts[:depth])), name))

    found = store.below(folder) if "**" in pattern else store.walk(folder, leads_to_matches)
    for name in [name for name, info in found.items() if info["type"] == "directory" and matches(name)]:
        found |= {f"{name}/{inner}": info for inner, info in store.below(_joined(folder, name)).items()}
    chosen = {
        name: info
        for name, info in _visible(found, store).items()
        if matches(name) or any(matches(str(parent)) for parent in PurePosixPath(name).parents[:-1])
    }
    objects = _objects(store, folder, chosen)
    return _Listing(_completing(store, folder, list(chosen), "") | objects, pattern)


def _visible(found: dict[str, Info], store: RemoteFS) -> dict[str, Info]:
    """Not hidden files, Etude's own folders, or the card of a data set on the hub."""
    paths = {name: PurePosixPath(name) for name, info in found.items() if info["type"] != "directory"}
    own = {path.parent for path in paths.values() if path.name in (RECORD_FILE, CACHE_TAG)}
    return {
        name: found[name]
        for name, path in paths.items()
        if is_plain_name(_local_name(store, name))
        and not any(part.startswith(".") for part in path.parts)
        and own.isdisjoint(path.parents[:-1])
        and (store.protocol, name) != ("hf", "README.md")
    }


def _objects(store: RemoteFS, folder: str, found: dict[str, Info]) -> dict[str, _RemoteFile]:
    if not found:
        raise NotFoundError(f"nothing found at {store.url}.")
    paths = {name: _joined(folder, name) for name in found}
    return {  # a page of links says nothing about the files
        _local_name(store, name): _object(path, store.info(path) if store.on_web else found[name])
        for name, path in paths.items()
    }


def _completing(store: RemoteFS, folder: str, names: list[str], query: str) -> dict[str, _RemoteFile]:
    """Both files of each token store among `names`, and the tokenizer beside it."""
    stores = [path for path in map(PurePosixPath, names) if path.suffix in _STORE_SUFFIXES]
    wanted = {path.with_suffix(suffix) for path in stores for suffix in _STORE_SUFFIXES}
    wanted |= {path.with_name(name) for path in stores for name in _BESIDE_A_STORE}
    objects = {}
    for name in sorted(map(str, wanted)):
        path = _joined(folder, name) + query
        with suppress(NotFoundError, AccessDeniedError):  # as some stores answer for what is not there
            objects[_local_name(store, name)] = _object(path, store.info(path))
    return objects


def _object(path: str, info: Info) -> _RemoteFile:
    said = {key.lower(): value for key, value in info.items()}
    tag = next((said[key] for key in (*_TAGS, *_TIMES) if said.get(key)), None)
    tag = tag.timestamp() if isinstance(tag, datetime) else tag  # a listing may spell either differently
    return _RemoteFile(path, info.get("size"), str(tag).strip('"') if tag else None)


def _local_name(store: RemoteFS, name: str) -> str:
    return unquote(name) if store.on_web else name


def _joined(folder: str, name: str) -> str:
    return f"{folder.rstrip('/')}/{name}" if folder else name


Item = TypeVar("Item")
Result = TypeVar("Result")

_AT_ONCE = 8
_ENTRY = re.compile(r"[0-9a-f]{32}")


class _NothingThere(DataError):
    """The store answered, and has no such object."""


@dataclass
class _Command:
    """A store is asked about an address once in a command, so all its readers see the same data."""

    # Downloads are reported in the command's own log scope, even where their reader is silenced.
    context: Context = field(default_factory=copy_context)
    cache: Cache | None = None
    fetched: dict[str, Path] = field(default_factory=dict)
    stores: dict[tuple[str, str, str], RemoteFS] = field(default_factory=dict)
    outages: dict[tuple[str, str, str], UnreachableError] = field(default_factory=dict)
    warned: set[tuple[str, str, str]] = field(default_factory=set)
    lock: threading.Lock = field(default_factory=threading.Lock)


_commands = [_Command()]
_origins: dict[str, tuple[Path, str]] = {}  # by the name of a cache entry: a folder in it, and its address


@contextmanager
def download_scope() -> Iterator[None]:
    """Around one command."""
    _commands.append(command := _Command())
    try:
        yield
    finally:
        _commands[:] = [each for each in _commands if each is not command]


def set_download_cache(cache: Cache, report_here: bool = False) -> None:
    """For the rest of the command, in which some readers have no config to find the cache by."""
    command = _commands[-1]
    command.cache = cache
    if report_here:
        command.context = copy_context()


def to_local_path(place: str, key: str) -> Path:
    """A path as it is, or the copy of what is at an address. `key` names it in messages."""
    if not is_url(place):
        return Path(place)
    command, address = _commands[-1], strip_credentials(place)
    if address not in command.fetched:
        command.fetched[address] = _fetched(address, key, command)
    return command.fetched[address]


def fetch_optional(address: str, key: str) -> Path | None:
    """For what a run can do without. That it was missing is remembered, for when the store is down."""
    lacking = (
        (_commands[-1].cache or Cache()).folder / "missing" / value_digest(strip_credentials(address))[:32]
    )
    try:
        path = to_local_path(address, key)
    except _NothingThere:
        lacking.parent.mkdir(parents=True, exist_ok=True)
        lacking.touch()
    except DataError:
        if not lacking.exists():
            raise
    else:
        lacking.unlink(missing_ok=True)
        return path
    return None


def resolve_url(path: Path, name: str) -> str | None:
    """What `name` means in the file at `path`, if that was fetched."""
    if not (origin := next(filter(None, map(_origins.get, path.parts)), None)) or Path(name).is_absolute():
        return None
    head, folder, tail = split_url(origin[1])
    inner = path.parent.relative_to(origin[0]).as_posix() + "/" + name
    top, _, within = folder.partition("/")  # no number of dots leads to another host or bucket
    within = posixpath.normpath(
        f"/{within}/{quote(inner) if head.startswith('http') else inner}".replace("//", "/")
    )
    return head + (top + within if folder else within[1:]) + tail


def restore_urls(text: str) -> str:
    """With each fetched file called what the user calls it."""
    for folder, address in filter(None, map(_origins.get, set(_ENTRY.findall(text)))):
        head, path, _ = split_url(strip_credentials(address))
        text = text.replace(str(folder), head + path).replace(display_path(folder), head + path)
    return text


def fetch_each(work: Callable[[Item], Result], items: Sequence[Item], task: str) -> list[Result]:
    """Several at a time however few the cores, since they wait for the network."""
    if len(items) < 2:
        return list(map(work, items))
    results: list[Result] = []
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        for start in range(0, len(items), 32 * _AT_ONCE):
            for result in pool.map(work, items[start : start + 32 * _AT_ONCE]):
                results.append(result)
                _commands[-1].context.copy().run(report_progress, task, len(results), len(items))
    return results


def _fetched(address: str, key: str, command: _Command) -> Path:
    cache = command.cache or Cache()
    head, path, tail = split_url(restore_credentials(address))
    host, last = (head, path.partition("/")[0], tail), cache.folder / "addresses" / value_digest(address)[:32]
    try:
        if outage := command.outages.get(host):  # or each of its recordings would wait in turn
            raise UnreachableError(str(outage))
        store = _store(address, host, command)
        listing = _list_remote(store)
    except NotFoundError as error:
        raise _NothingThere(f"{key}: {error}") from None
    except RemoteError as error:
        if isinstance(error, UnreachableError):
            command.outages[host] = error
        if not (copy := _last_copy(last, cache)):
            raise DataError(f"{key}: {error}") from None
        if host not in command.warned:
            command.warned.add(host)
            command.context.copy().run(logger.warning, f"{key}: {error} Going on with the copy in the cache.")
        folder, rest = copy
    else:
        try:
            folder, rest = _tree(store, listing, cache), listing.rest
        except RemoteError as error:
            raise DataError(f"{key}: {error}") from None
        if _last_copy(last, cache) != (folder, rest):
            last.parent.mkdir(exist_ok=True)
            with suppress(FileNotFoundError, PermissionError):  # another process is writing the same
                write_json(last, {"folder": folder.relative_to(cache.folder).as_posix(), "rest": rest})
    _origins[folder.parent.name] = folder, head + _folder_of(path, rest) + tail
    return folder / rest


def _store(address: str, host: tuple[str, str, str], command: _Command) -> RemoteFS:
    """One connection serves all the recordings that a table names."""
    with command.lock:
        if host not in command.stores:
            command.stores[host] = RemoteFS(address)
        return command.stores[host].at(address)


def _last_copy(record: Path, cache: Cache) -> tuple[Path, str] | None:
    with suppress(DataError):
        last = read_json(record, DataError)
        if (folder := cache.folder / last["folder"]).is_dir():
            return folder, last["rest"]
    return None


def _folder_of(path: str, rest: str) -> str:
    parts = path.rstrip("/").split("/")
    return "/".join(parts[: len(parts) - len(PurePosixPath(rest).parts)])


def _tree(store: RemoteFS, listing: _Listing, cache: Cache) -> Path:
    """The copy of the listing's folder. It has that folder's name, which may be a label."""
    head, path, tail = split_url(store.url)
    folder = _folder_of(path, listing.rest)

    def copy(name: str) -> Path:
        return _copy(
            store, listing.objects[name], (head, f"{folder}/{name}", tail), posixpath.basename(name), cache
        )

    names = sorted(listing.objects)
    copies = dict(zip(names, fetch_each(copy, names, f"Fetching {store.url}"), strict=True))
    if names == [listing.rest]:
        return copies[listing.rest].parent

    def link(entry: Path) -> None:
        for name, original in copies.items():
            (place := entry / _last_name(folder) / name).parent.mkdir(parents=True, exist_ok=True)
            _link(place, original)

    versions = {name: original.parents[1].name for name, original in copies.items()}
    return cache.entry("folders", [head, folder, versions], link) / _last_name(folder)


def _link(place: Path, original: Path) -> None:
    """Windows wants a privilege for the first kind, and some file systems have neither."""
    try:
        place.symlink_to(os.path.relpath(original, place.parent))
    except OSError:
        try:
            place.hardlink_to(original)
        except OSError:
            shutil.copyfile(original, place)


def _copy(
    store: RemoteFS, wanted: _RemoteFile, address: tuple[str, str, str], name: str, cache: Cache
) -> Path:
    inner = Path(_last_name(address[1].rpartition("/")[0]), name)

    def fetch(entry: Path) -> None:
        store.download(wanted.path, entry / inner)
        if wanted.size not in (None, (entry / inner).stat().st_size):
            raise UnreachableError(f"{''.join(address)} was cut short, or changed, while it was fetched.")

    if wanted.version is not None:
        return cache.entry("objects", [address, wanted.size, wanted.version], fetch) / inner
    # Only its content can tell whether it has changed.
    with cache.scratch() as scratch:
        fetch(scratch)
        digest, folder = file_digest(scratch / inner), scratch / inner.parent

        def keep(entry: Path) -> None:
            folder.rename(entry / folder.name)

        return cache.entry("objects", [address, digest], keep) / inner


def _last_name(folder: str) -> str:
    return name if is_plain_name(name := folder.rpartition("/")[2]) else "data"
