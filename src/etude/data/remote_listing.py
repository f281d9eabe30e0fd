"""The objects that an address comes to, chosen as files on a disk would be."""

import re
from contextlib import suppress
from datetime import datetime
from pathlib import PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote

from etude.addresses import in_three
from etude.errors import DataError
from etude.markers import CACHE_TAG, RECORD_FILE
from etude.stores import Info, Missing, Refused, Store, is_plain_name

_MAGIC = re.compile(r"[*?\[]")
_STORE_SUFFIXES = (".bin", ".idx")
_BESIDE_A_STORE = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
# What a store may say that changes with an object's content, the most telling first.
_TAGS = ("etag", "blob_id", "xet_hash", "md5hash", "content-md5", "crc", "sha", "generation")
_TIMES = ("mtime", "lastmodified", "last-modified", "last_modified", "updated", "modify", "created")


class Object(NamedTuple):
    path: str  # in its store
    size: int | None
    version: str | None


class Listing(NamedTuple):
    """Of a folder: the one that the address names, or the last one in it before a name or a pattern."""

    objects: dict[str, Object]  # by name within the folder
    rest: str  # of the address, after the folder


def listing_of(store: Store) -> Listing:
    query = in_three(store.path)[2] if store.on_web else ""
    path = store.path.removesuffix(query)
    folder, _, name = path.rpartition("/")
    info: Info = {"type": "directory"} if store.on_web and not name else {}
    try:
        info = info or store.info(store.path)
    except Missing:
        if _MAGIC.search(path):
            return _matching(store, path)
        if not (beside := _completing(store, folder, [f"{name}.idx"], query)).get(f"{name}.idx"):
            raise
        return Listing(beside, name)
    if info["type"] == "directory":
        found = _visible(store.below(path), store)
        return Listing(_objects(store, path, found), "")
    own = {_local_name(store, name): _object(store.path, info)}
    if not all(map(is_plain_name, own)):
        raise DataError(f"{store.address} does not end in a file's name.")
    return Listing(_completing(store, folder, [name], query) | own, _local_name(store, name))


def _matching(store: Store, path: str) -> Listing:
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
    return Listing(_completing(store, folder, list(chosen), "") | objects, pattern)


def _visible(found: dict[str, Info], store: Store) -> dict[str, Info]:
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


def _objects(store: Store, folder: str, found: dict[str, Info]) -> dict[str, Object]:
    if not found:
        raise Missing(f"nothing found at {store.address}.")
    paths = {name: _joined(folder, name) for name in found}
    return {  # a page of links says nothing about the files
        _local_name(store, name): _object(path, store.info(path) if store.on_web else found[name])
        for name, path in paths.items()
    }


def _completing(store: Store, folder: str, names: list[str], query: str) -> dict[str, Object]:
    """Both files of each token store among `names`, and the tokenizer beside it."""
    stores = [path for path in map(PurePosixPath, names) if path.suffix in _STORE_SUFFIXES]
    wanted = {path.with_suffix(suffix) for path in stores for suffix in _STORE_SUFFIXES}
    wanted |= {path.with_name(name) for path in stores for name in _BESIDE_A_STORE}
    objects = {}
    for name in sorted(map(str, wanted)):
        path = _joined(folder, name) + query
        with suppress(Missing, Refused):  # as some stores answer for what is not there
            objects[_local_name(store, name)] = _object(path, store.info(path))
    return objects


def _object(path: str, info: Info) -> Object:
    said = {key.lower(): value for key, value in info.items()}
    tag = next((said[key] for key in (*_TAGS, *_TIMES) if said.get(key)), None)
    tag = tag.timestamp() if isinstance(tag, datetime) else tag  # a listing may spell either differently
    return Object(path, info.get("size"), str(tag).strip('"') if tag else None)


def _local_name(store: Store, name: str) -> str:
    return unquote(name) if store.on_web else name


def _joined(folder: str, name: str) -> str:
    return f"{folder.rstrip('/')}/{name}" if folder else name
