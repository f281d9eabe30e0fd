"""Filling the templates. Whatever goes into one is escaped.

A page is for sharing, so like a model card it names files without saying where they are.
"""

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


def render(template: str, **values: Any) -> str:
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


_NAME = r"""[^\s/\\'"`,;:()\[\]{}<>]"""  # a character of a file's name, as far as a sentence lets one tell
_OUTSIDE_A_WORD = r"(?<![\w./\\*~<-])"


class PagePaths:
    """For all the runs on one page, so that two files of one name get two."""

    def __init__(self, runs: Sequence[StoredRun]) -> None:
        self._names = PathShortener()
        known = [Path.cwd(), expand_user("~"), *(run.path.absolute() for run in runs)]
        texts = {text for run in runs for text in _texts_in([run.settings, run.record.settings])}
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
        return self._within(self._names.shorten_settings(run.settings))

    def findings(self, findings: Iterable[Finding]) -> list[Finding]:
        """The reason why a run failed may name a file."""
        return [replace(finding, evidence=self.in_text(finding.evidence)) for finding in findings]

    def in_text(self, text: str) -> str:
        """A message, with a name for each absolute path in it."""
        return self._path.sub(lambda match: self._names.shorten(match[0]), text)

    def _within(self, value: Any) -> Any:
        """An option of a user's objective or callback may have a path in the middle of its text."""
        if isinstance(value, Mapping):
            return {key: self._within(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._within, value))
        return self.in_text(value) if isinstance(value, str) else value


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts_in(item)
