"""Data at an address, as files in the cache under their own names, so that no reader knows the difference.

Each version of an object is fetched once. A folder, a glob or a token store is a tree of links to those.
"""

import os
import posixpath
import re
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import TypeVar
from urllib.parse import quote

from etude.addresses import as_given, in_three, is_address, public
from etude.data.cache import Cache
from etude.data.remote_listing import Listing, Object, listing_of
from etude.digests import file_digest, value_digest
from etude.errors import DataError
from etude.files import shown
from etude.json_files import read_json, write_json
from etude.observer import Observer
from etude.stores import Missing, Store, StoreError, Unreachable, is_plain_name

Item = TypeVar("Item")
Result = TypeVar("Result")

_AT_ONCE = 8
_ENTRY = re.compile(r"[0-9a-f]{32}")


class _NothingThere(DataError):
    """The store answered, and has no such object."""


@dataclass
class _Command:
    """A store is asked about an address once in a command, so all its readers see the same data."""

    observer: Observer = field(default_factory=Observer)
    cache: Cache | None = None
    fetched: dict[str, Path] = field(default_factory=dict)
    stores: dict[tuple[str, str, str], Store] = field(default_factory=dict)
    outages: dict[tuple[str, str, str], Unreachable] = field(default_factory=dict)
    warned: set[tuple[str, str, str]] = field(default_factory=set)
    lock: threading.Lock = field(default_factory=threading.Lock)


_commands = [_Command()]
_origins: dict[str, tuple[Path, str]] = {}  # by the name of a cache entry: a folder in it, and its address


@contextmanager
def downloading(observer: Observer) -> Iterator[None]:
    """Around one command."""
    _commands.append(command := _Command(observer))
    try:
        yield
    finally:
        _commands[:] = [each for each in _commands if each is not command]


def download_into(cache: Cache, observer: Observer | None = None) -> None:
    """For the rest of the command, in which some readers have no config to find the cache by."""
    command = _commands[-1]
    command.cache, command.observer = cache, observer or command.observer


def local(place: str, key: str) -> Path:
    """A path as it is, or the copy of what is at an address. `key` names it in messages."""
    if not is_address(place):
        return Path(place)
    command, address = _commands[-1], public(place)
    if address not in command.fetched:
        command.fetched[address] = _fetched(address, key, command)
    return command.fetched[address]


def local_if_there(address: str, key: str) -> Path | None:
    """For what a run can do without. That it was missing is remembered, for when the store is down."""
    lacking = (_commands[-1].cache or Cache()).folder / "missing" / value_digest(public(address))[:32]
    try:
        path = local(address, key)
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


def address_beside(path: Path, name: str) -> str | None:
    """What `name` means in the file at `path`, if that was fetched."""
    if not (origin := next(filter(None, map(_origins.get, path.parts)), None)) or Path(name).is_absolute():
        return None
    head, folder, tail = in_three(origin[1])
    inner = path.parent.relative_to(origin[0]).as_posix() + "/" + name
    top, _, within = folder.partition("/")  # no number of dots leads to another host or bucket
    within = posixpath.normpath(
        f"/{within}/{quote(inner) if head.startswith('http') else inner}".replace("//", "/")
    )
    return head + (top + within if folder else within[1:]) + tail


def as_addresses(text: str) -> str:
    """With each fetched file called what the user calls it."""
    for folder, address in filter(None, map(_origins.get, set(_ENTRY.findall(text)))):
        head, path, _ = in_three(public(address))
        text = text.replace(str(folder), head + path).replace(shown(folder), head + path)
    return text


def each_of(work: Callable[[Item], Result], items: Sequence[Item], task: str) -> list[Result]:
    """Several at a time however few the cores, since they wait for the network."""
    if len(items) < 2:
        return list(map(work, items))
    results: list[Result] = []
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        for start in range(0, len(items), 32 * _AT_ONCE):
            for result in pool.map(work, items[start : start + 32 * _AT_ONCE]):
                results.append(result)
                _commands[-1].observer.working(task, len(results), len(items))
    return results


def _fetched(address: str, key: str, command: _Command) -> Path:
    cache = command.cache or Cache()
    head, path, tail = in_three(as_given(address))
    host, last = (head, path.partition("/")[0], tail), cache.folder / "addresses" / value_digest(address)[:32]
    try:
        if outage := command.outages.get(host):  # or each of its recordings would wait in turn
            raise Unreachable(str(outage))
        store = _store(address, host, command)
        listing = listing_of(store)
    except Missing as error:
        raise _NothingThere(f"{key}: {error}") from None
    except StoreError as error:
        if isinstance(error, Unreachable):
            command.outages[host] = error
        if not (copy := _last_copy(last, cache)):
            raise DataError(f"{key}: {error}") from None
        if host not in command.warned:
            command.warned.add(host)
            command.observer.warn(f"{key}: {error} Going on with the copy in the cache.")
        folder, rest = copy
    else:
        try:
            folder, rest = _tree(store, listing, cache), listing.rest
        except StoreError as error:
            raise DataError(f"{key}: {error}") from None
        if _last_copy(last, cache) != (folder, rest):
            last.parent.mkdir(exist_ok=True)
            with suppress(FileNotFoundError, PermissionError):  # another process is writing the same
                write_json(last, {"folder": folder.relative_to(cache.folder).as_posix(), "rest": rest})
    _origins[folder.parent.name] = folder, head + _folder_of(path, rest) + tail
    return folder / rest


def _store(address: str, host: tuple[str, str, str], command: _Command) -> Store:
    """One connection serves all the recordings that a table names."""
    with command.lock:
        if host not in command.stores:
            command.stores[host] = Store(address)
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


def _tree(store: Store, listing: Listing, cache: Cache) -> Path:
    """The copy of the listing's folder. It has that folder's name, which may be a label."""
    head, path, tail = in_three(store.address)
    folder = _folder_of(path, listing.rest)

    def copy(name: str) -> Path:
        return _copy(
            store, listing.objects[name], (head, f"{folder}/{name}", tail), posixpath.basename(name), cache
        )

    names = sorted(listing.objects)
    copies = dict(zip(names, each_of(copy, names, f"Fetching {store.address}"), strict=True))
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


def _copy(store: Store, wanted: Object, address: tuple[str, str, str], name: str, cache: Cache) -> Path:
    inner = Path(_last_name(address[1].rpartition("/")[0]), name)

    def fetch(entry: Path) -> None:
        store.download(wanted.path, entry / inner)
        if wanted.size not in (None, (entry / inner).stat().st_size):
            raise Unreachable(f"{''.join(address)} was cut short, or changed, while it was fetched.")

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
