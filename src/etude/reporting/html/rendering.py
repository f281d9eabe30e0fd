"""Filling the report's templates, with every value escaped and every local path shortened to a name."""

import base64
import hashlib
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path, PurePath
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from etude.config.settings import Settings
from etude.reporting import wording
from etude.reporting.redaction import PathShortener
from etude.reporting.stored_run import StoredRun
from etude.utils.files import expand_user
from etude.utils.formatting import escape_controls, format_count
from etude.utils.summary import Finding
from etude.utils.urls import is_url
from etude.version import __version__

_TEMPLATES = Path(__file__).with_name("templates")
_NAME = r"""[^\s/\\'"`,;:()\[\]{}<>]"""  # a character of a file's name, as far as a sentence lets one tell
_OUTSIDE_A_WORD = r"(?<![\w./\\*~<-])"


def render(template: str, **values: Any) -> str:
    """Return the HTML that a template gives with these values."""
    page = _environment().get_template(template).render(values, written=time.strftime("%Y-%m-%d %H:%M %Z"))
    return escape_controls(page).encode(errors="backslashreplace").decode()  # a file's name may be no Unicode


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(_TEMPLATES),
        autoescape=True,
        auto_reload=False,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    style, script = ((_TEMPLATES / name).read_text(encoding="utf-8") for name in ("page.css", "page.js"))
    checksum = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    environment.globals |= {
        "style": Markup(style),
        "script": Markup(script),
        "script_checksum": checksum,
        "version": __version__,
    }
    environment.filters |= {
        "number": wording.format_score,
        "compact": wording.format_compact,
        "time": wording.format_seconds,
        "moment": wording.format_timestamp,
        "counted": format_count,
        "words": wording.to_title,
    }
    return environment


class PagePaths:
    """Shortens the paths of all the runs on a page, so that two files of one name still get two names."""

    def __init__(self, runs: Sequence[StoredRun]) -> None:
        self._shortener = PathShortener()
        known = [Path.cwd(), expand_user("~"), *(run.path.absolute() for run in runs)]
        texts = {text for run in runs for text in _find_texts([run.settings, run.record.settings])}
        known += [Path(text) for text in texts if PurePath(text).is_absolute()]
        # A name with a space cannot be told from a sentence, so the runs' own folders are matched whole.
        places = {str(folder) for path in known for folder in (path, *path.parents) if folder.name}
        places |= set(filter(is_url, texts))
        starts = [re.escape(place) for place in sorted(places, key=len, reverse=True)]
        unknown = rf"(?:file://|[A-Za-z]:)?[/\\]{_NAME}+(?=[/\\]{_NAME})"
        self._path = re.compile(
            rf"{_OUTSIDE_A_WORD}(?:{'|'.join([*starts, unknown])})(?:[/\\]{_NAME}+)*(?![\w-])(?<!\.)"
        )

    def settings(self, run: StoredRun) -> Settings:
        """Return a run's settings with their paths shortened."""
        return self._shorten_values(self._shortener.shorten_settings(run.settings))

    def findings(self, findings: Iterable[Finding]) -> list[Finding]:
        """Return the findings with their paths shortened: the reason why a run failed may name a file."""
        return [replace(finding, evidence=self.shorten(finding.evidence)) for finding in findings]

    def shorten(self, text: str) -> str:
        """Return a message with each absolute path in it cut down to a name."""
        return self._path.sub(lambda match: self._shortener.shorten(match[0]), text)

    def _shorten_values(self, value: Any) -> Any:
        """An option of a user's objective or callback may have a path in the middle of its text."""
        if isinstance(value, Mapping):
            return {key: self._shorten_values(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._shorten_values, value))
        return self.shorten(value) if isinstance(value, str) else value


def _find_texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _find_texts(item)
