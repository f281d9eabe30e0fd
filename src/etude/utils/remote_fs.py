"""Remote storage through fsspec, with a time limit, three kinds of error, and no credentials in messages."""

import errno
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from copy import copy
from pathlib import Path
from typing import Any, TypeVar

from etude.errors import ConfigError, EtudeError, InputError, first_line
from etude.utils.files import replace, sync
from etude.utils.urls import parse_login, redact, restore_credentials, split_url

T = TypeVar("T")
Info = dict[str, Any]

ANSWER_SECONDS = 30.0
_S3 = ("s3", "s3a")
_WEB = ("http", "https")
_ATOMIC_PROTOCOLS = (*_S3, "gs", "gcs", "az", "abfs", "abfss", "hf", "memory")
_LISTED_AT_ONCE = (*_S3, "gs", "gcs", "hf")  # one request, or one series of pages, covers a whole tree
_REMEDIES = dict.fromkeys(_S3, "pip install 'etude[s3]'") | dict.fromkeys(_WEB, "pip install aiohttp")


class RemoteError(InputError):
    """The server did not do what was asked."""


class NotFoundError(RemoteError):
    """The server answered that there is no such object."""


class AccessDeniedError(RemoteError):
    """The server wants other credentials."""


class UnreachableError(RemoteError):
    """The server gave no usable answer."""


class RemoteFS:
    """A connection to the file system at a URL. `path` is that URL as fsspec spells it; methods take such."""

    def __init__(self, url: str) -> None:
        self.url = url
        head = split_url(url)[0]
        self.protocol = head.rpartition("::")[2].partition("://")[0] or "file"
        self.on_web = self.protocol in _WEB
        self._fs, self.path = self._with_timeout(self._connect)

    def at(self, url: str) -> "RemoteFS":
        """Return the file system at another URL on the same host, over the same connection."""
        other, (head, path, tail) = copy(self), split_url(restore_credentials(url))
        query = tail if self.on_web else ""
        plain = url if self.protocol in _S3 else head.rpartition("::")[2] + path + query
        other.url, other.path = url, self._fs._strip_protocol(plain)
        return self if url == self.url else other

    def info(self, path: str) -> Info:
        """Return fsspec's description of an object or folder."""
        return self._with_timeout(lambda: self._fs.info(path))

    def read(self, path: str) -> bytes:
        """Return the content of a small object."""
        self._fs.invalidate_cache()
        return self._with_timeout(lambda: self._fs.cat_file(path))

    def below(self, folder: str) -> dict[str, Info]:
        """Return all the objects in `folder`, however deep, by their names within it.

        A folder that cannot be listed is an error. fsspec's general `find` would take it for an empty one.
        """
        if self.protocol in _LISTED_AT_ONCE:
            with self._translating_errors():
                self._fs.invalidate_cache()
                found = self._fs.find(folder, detail=True)
            objects = {path: info for path, info in found.items() if not path.endswith("/")}
            return _relative_to(folder, objects)
        found = self.walk(folder, lambda name: True)
        return {name: info for name, info in found.items() if info["type"] != "directory"}

    def walk(self, folder: str, enter: Callable[[str], bool]) -> dict[str, Info]:
        """Return the entries of `folder`, and of each subfolder that passes `enter`, by relative name."""
        self._fs.invalidate_cache()
        found = self._entries(folder)
        waiting = list(found)
        for name in waiting:
            if found[name]["type"] == "directory" and enter(name):
                inner = f"{folder.rstrip('/')}/{name}" if folder else name
                try:
                    entries = {f"{name}/{own}": info for own, info in self._entries(inner).items()}
                except RemoteError as error:
                    kind = AccessDeniedError if isinstance(error, AccessDeniedError) else UnreachableError
                    raise kind(f"the folder {name} could not be listed: {error}") from None
                waiting += [own for own in entries if own not in found]
                found |= entries
        return dict(sorted(found.items()))

    def _entries(self, folder: str) -> dict[str, Info]:
        with self._translating_errors():
            return _relative_to(folder, {info["name"]: info for info in self._fs.ls(folder, detail=True)})

    def download(self, path: str, target: Path) -> None:
        """Copy an object to a local file."""
        target.parent.mkdir(parents=True, exist_ok=True)
        with self._translating_errors():
            self._fs.get_file(path, str(target))

    def upload(self, source: Path, path: str) -> None:
        """Copy a local file atomically: the object is at all times the old one or the new one."""
        with self._translating_errors():
            if self.protocol in _ATOMIC_PROTOCOLS:
                self._fs.put_file(str(source), path)
                return
            self._fs.makedirs(path.rpartition("/")[0], exist_ok=True)
            self._fs.put_file(str(source), _scratch_path(path))
            if self.protocol == "file":
                sync(Path(_scratch_path(path)))
                replace(Path(_scratch_path(path)), Path(path))  # on Windows, `mv` would copy over the old one
            else:
                self._fs.mv(_scratch_path(path), path)

    def delete(self, path: str) -> None:
        """Delete an object, if it exists, and what an interrupted upload of it left."""
        for each in [path] if self.protocol in _ATOMIC_PROTOCOLS else [path, _scratch_path(path)]:
            with suppress(NotFoundError), self._translating_errors():
                self._fs.rm_file(each)

    def delete_if_empty(self, folder: str) -> None:
        """Delete a folder, unless something is in it."""
        if self.protocol not in _ATOMIC_PROTOCOLS:  # which have no folders
            with suppress(RemoteError), self._translating_errors():
                self._fs.rmdir(folder)

    def _connect(self) -> tuple[Any, str]:
        import fsspec

        url = restore_credentials(self.url)
        if self.protocol not in fsspec.available_protocols():
            raise ConfigError(f"{self.url}: fsspec knows no protocol called {self.protocol}.")
        try:
            options = self._options(url, fsspec.config.conf.get(self.protocol, {}))
            plain = self.url if self.protocol in _S3 and "::" not in url else url
            fs, path = fsspec.core.url_to_fs(plain, skip_instance_cache=True, **options)
        except ImportError as error:
            remedy = _REMEDIES.get(self.protocol, error)
            raise ConfigError(f"{self.url} needs a package that is not installed: {remedy}") from None
        if self.protocol in _S3:
            fs.retries = 2  # each of which is several of botocore's
        return fs, path

    def _options(self, url: str, configured: dict[str, Any]) -> dict[str, Any]:
        """Return our defaults for the connection, which the user's own fsspec configuration overrides."""
        if "::" in url:
            return {}
        if self.protocol in _S3:
            retries = {"retries": {"mode": "standard", "total_max_attempts": 3}}
            login = dict(zip(("key", "secret"), parse_login(url) or (), strict=False))
            return {"config_kwargs": retries | configured.get("config_kwargs", {}), **login}
        if self.on_web:
            from aiohttp import ClientTimeout

            # aiohttp would cut off any download after five minutes, and respell a signature.
            client = {"timeout": ClientTimeout(None, sock_connect=10, sock_read=60), "trust_env": True}
            return {"client_kwargs": client | configured.get("client_kwargs", {}), "encoded": "?" in url}
        return {}

    def _with_timeout(self, request: Callable[[], T]) -> T:
        """Make a request under our own time limit, since file systems share none and some have none."""
        answer = Future[T]()

        def run() -> None:
            try:
                answer.set_result(request())
            except Exception as error:
                answer.set_exception(error)

        thread = threading.Thread(target=run, name="store", daemon=True)
        thread.start()
        thread.join(ANSWER_SECONDS)
        if not answer.done():
            raise UnreachableError(f"{self.url} cannot be reached: no answer in {ANSWER_SECONDS:g} seconds.")
        with self._translating_errors():
            return answer.result()

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except EtudeError:
            raise
        except Exception as error:  # each file system raises its own client's errors
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise self._translate(error) from None

    def _translate(self, error: BaseException) -> RemoteError:
        # The web's file system reports every failure as a missing file, with the truth as its cause.
        cause = error.__cause__ if self.on_web and error.__cause__ else error
        status = getattr(cause, "status", None) or getattr(getattr(cause, "response", 0), "status_code", None)
        reason = redact(first_line(cause) or type(cause).__name__).rstrip(".")
        kind = type(cause).__name__
        is_denied = isinstance(cause, PermissionError) or status in (401, 403)
        if is_denied or "Credential" in kind or "Auth" in kind:
            return AccessDeniedError(
                f"{self.url} refused access: {reason}. "
                "Check the credentials in the environment, or in fsspec's configuration."
            )
        if isinstance(cause, FileNotFoundError | NotADirectoryError) or status == 404:
            why = f" ({reason})" if "bucket does not" in reason or "repository" in reason else ""
            return NotFoundError(f"nothing found at {self.url}{why}.")
        return UnreachableError(f"{self.url} cannot be reached: {reason}.")


def is_plain_name(name: str) -> bool:
    """Return whether a name from a server stays inside the folder that it is joined to, on any system."""
    parts = name.replace("\\", "/").split("/")
    return not {"", ".", ".."} & set(parts) and "\0" not in name and not Path(name).anchor


def _relative_to(folder: str, found: dict[str, Info]) -> dict[str, Info]:
    """Key a listing by names within `folder`. It may hold the folder itself, or on the web, outside links."""
    start = folder.rstrip("/") + "/" if folder else ""
    names = {path: path.removeprefix(start).rstrip("/") for path in found if path.startswith(start)}
    return {name: found[path] for path, name in names.items() if name}


def _scratch_path(path: str) -> str:
    folder, _, name = path.rpartition("/")
    return f"{folder}/.{name}.etude-partial"
