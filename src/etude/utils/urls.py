"""Addresses such as s3://bucket/name, and the credentials that may be typed into one.

Everything but `stores.py` sees an address without its credentials, which stay in this module's memory.
"""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from etude.errors import ConfigError

_PROTOCOL = r"[A-Za-z][A-Za-z0-9+._-]+"
_ADDRESS = re.compile(rf"({_PROTOCOL}::)*{_PROTOCOL}://")
_IN_TEXT = re.compile(rf"{_PROTOCOL}://((?!,{_PROTOCOL}://)[^\s'\"])*[^\s'\".,:;)\]]")
_LINK = re.compile(rf"::(?={_PROTOCOL}(?:://|::))")
_LOGIN = re.compile(r"[^/:\[]*:(?!\d+/)[^@]*(@[^/@]*)*@")  # a password may hold a slash; a port is none
_WEB = ("http", "https")
_NO_LOGIN = ("git", "github")  # their owner:repository@commit only looks like one
# A signature may be called anything, so only parameters that are known to choose content are kept.
_CHOOSING = re.compile(
    r"(dl|download|export|file|filename|format|gid|id|name|path|raw|ref|revision|split|versionId)=", re.I
)
_SHORTEST_SECRET = 6  # a shorter one would be found in ordinary words

_typed: dict[str, str] = {}
_secrets: set[str] = set()


def is_url(text: object) -> bool:
    return isinstance(text, str) and bool(_ADDRESS.match(text))


def strip_credentials(address: str) -> str:
    """Return the URL as it may be stored and shown. Its credentials stay in memory."""
    clean, secrets = _divided(address)
    if clean != address:
        _typed[clean] = address
        _secrets.update(form for each in secrets for form in (each, unquote(each)))
    return clean


def restore_credentials(address: str) -> str:
    return _typed.get(address, address)


def strip_all_credentials(settings: Mapping[str, Any]) -> dict[str, Any]:
    queries: dict[str, str] = {}

    def cleaned(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: cleaned(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(cleaned, value))
        if not is_url(value) or (clean := strip_credentials(value)) == value:
            return value
        if queries.setdefault(clean, query := value.partition("?")[2]) != query:
            raise ConfigError(
                f"{clean} is given twice with different queries, which Etude does not store and so "
                "cannot tell apart. Download these files, and name the copies."
            )
        return clean

    return cleaned(settings)


def redact(message: str) -> str:
    """For text that may quote an address, such as a library's error."""
    message = _IN_TEXT.sub(lambda match: _divided(match[0])[0], message)
    for secret in sorted(_secrets, key=len, reverse=True):
        message = message.replace(secret, "[hidden]") if len(secret) >= _SHORTEST_SECRET else message
    return message


def parse_login(address: str) -> tuple[str, str] | None:
    if not (match := _LOGIN.match(address.partition("://")[2])):
        return None
    user, _, password = match[0][:-1].partition(":")
    return unquote(user), unquote(password)


def split_url(address: str) -> tuple[str, str, str]:
    """Up to the path, the path, and what follows it: a query, or the address of an enclosing archive."""
    start = len(match[0]) if (match := _ADDRESS.match(address)) else 0
    protocol = address[:start].rpartition("::")[2].removesuffix("://")
    if login := _login(protocol, address[start:]):
        start += len(login)
    ends = _LINK.search(address, start), _query(protocol).search(address, start)
    end = min((match.start() for match in ends if match), default=len(address))
    return address[:start], address[start:end], address[end:]


def _login(protocol: str, rest: str) -> str:
    match = _LOGIN.match(_LINK.split(rest)[0]) if protocol not in _NO_LOGIN else None
    match = match or (re.match(r"[^/?]*@", rest) if protocol in _WEB else None)  # a token alone
    return match[0] if match else ""


def _query(protocol: str) -> re.Pattern[str]:
    """Elsewhere than on the web, a question mark may be part of a glob."""
    return re.compile(r"\?" if protocol in _WEB else r"\?(?=[\w.-]+=)")


def _divided(address: str) -> tuple[str, list[str]]:
    links, secrets = [], []
    for link in _LINK.split(address):
        protocol, separator, rest = link.partition("://")
        if login := _login(protocol, rest):
            secrets.append(login[:-1].split(":", 1)[-1])
        path, *query = _query(protocol).split(rest[len(login) :], maxsplit=1)
        parameters = query[0].split("&") if query else []
        kept = [each for each in parameters if _CHOOSING.match(each)]
        secrets += [each for each in parameters if each not in kept]
        links.append(protocol + separator + path + "?" * bool(kept) + "&".join(kept))
    return "::".join(links), secrets
