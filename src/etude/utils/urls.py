"""URLs such as s3://bucket/name, and the credentials that may be typed into one.

Only the code that connects to a server sees a URL with its credentials. They stay in this module's memory.
"""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from etude.errors import ConfigError
from etude.utils.files import map_leaves

_PROTOCOL = r"[A-Za-z][A-Za-z0-9+._-]+"
_URL = re.compile(rf"({_PROTOCOL}::)*{_PROTOCOL}://")
_URL_IN_TEXT = re.compile(rf"{_PROTOCOL}://((?!,{_PROTOCOL}://)[^\s'\"])*[^\s'\".,:;)\]]")
_LINK = re.compile(rf"::(?={_PROTOCOL}(?:://|::))")
_LOGIN = re.compile(r"[^/:\[]*:(?!\d+/)[^@]*(@[^/@]*)*@")  # a password may hold a slash; a port is none
_WEB = ("http", "https")
_NO_LOGIN = ("git", "github")  # their owner:repository@commit only looks like one
# A signature may be called anything, so only parameters that are known to choose content are kept.
_CONTENT_PARAMETER = re.compile(
    r"(dl|download|export|file|filename|format|gid|id|name|path|raw|ref|revision|split|versionId)=", re.I
)
_SHORTEST_SECRET = 6  # a shorter one would be found in ordinary words

_as_typed: dict[str, str] = {}  # each URL with its credentials, by the URL without them
_secrets: set[str] = set()


def is_url(text: object) -> bool:
    """Return whether a value is a URL, or a chain of them such as zip://a.txt::s3://bucket/b.zip."""
    return isinstance(text, str) and bool(_URL.match(text))


def strip_credentials(url: str) -> str:
    """Return the URL as it may be stored and shown. Its credentials stay in memory."""
    clean, secrets = _separate_secrets(url)
    if clean != url:
        _as_typed[clean] = url
        _secrets.update(form for each in secrets for form in (each, unquote(each)))
    return clean


def restore_credentials(url: str) -> str:
    """Return a URL as it was before `strip_credentials`, if that was in this process."""
    return _as_typed.get(url, url)


def strip_all_credentials(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings with the credentials stripped from every URL in them."""
    queries: dict[str, str] = {}

    def cleaned(value: Any) -> Any:
        if not is_url(value):
            return value
        clean, query = strip_credentials(value), value.partition("?")[2]
        if clean != value and queries.setdefault(clean, query) != query:
            raise ConfigError(
                f"{clean} is given twice with different queries, which Etude does not store and so "
                "cannot tell apart. Download these files, and name the copies."
            )
        return clean

    return map_leaves(cleaned, settings)


def redact(message: str) -> str:
    """Remove credentials from a text that may quote a URL, such as a library's error."""
    message = _URL_IN_TEXT.sub(lambda match: _separate_secrets(match[0])[0], message)
    for secret in sorted(_secrets, key=len, reverse=True):
        message = message.replace(secret, "[hidden]") if len(secret) >= _SHORTEST_SECRET else message
    return message


def parse_login(url: str) -> tuple[str, str] | None:
    """Return the user and the password in a URL, if it has them."""
    match = _LOGIN.match(url.partition("://")[2])
    if not match:
        return None
    user, _, password = match[0][:-1].partition(":")
    return unquote(user), unquote(password)


def split_url(url: str) -> tuple[str, str, str]:
    """Return what precedes the path, the path, and what follows: a query, or an enclosing archive's URL."""
    scheme = _URL.match(url)
    start = scheme.end() if scheme else 0
    protocol = url[:start].rpartition("::")[2].removesuffix("://")
    start += len(_find_login(protocol, url[start:]))
    ends = _LINK.search(url, start), _query_start(protocol).search(url, start)
    end = min((match.start() for match in ends if match), default=len(url))
    return url[:start], url[start:end], url[end:]


def _find_login(protocol: str, rest: str) -> str:
    match = _LOGIN.match(_LINK.split(rest)[0]) if protocol not in _NO_LOGIN else None
    match = match or (re.match(r"[^/?]*@", rest) if protocol in _WEB else None)  # a token alone
    return match[0] if match else ""


def _query_start(protocol: str) -> re.Pattern[str]:
    """Return what begins a query. Elsewhere than on the web, a question mark may be part of a glob."""
    return re.compile(r"\?" if protocol in _WEB else r"\?(?=[\w.-]+=)")


def _separate_secrets(url: str) -> tuple[str, list[str]]:
    links, secrets = [], []
    for link in _LINK.split(url):
        protocol, separator, rest = link.partition("://")
        if login := _find_login(protocol, rest):
            secrets.append(login[:-1].split(":", 1)[-1])
        path, *query = _query_start(protocol).split(rest[len(login) :], maxsplit=1)
        parameters = query[0].split("&") if query else []
        kept = [each for each in parameters if _CONTENT_PARAMETER.match(each)]
        secrets += [each for each in parameters if each not in kept]
        links.append(protocol + separator + path + ("?" + "&".join(kept) if kept else ""))
    return "::".join(links), secrets
