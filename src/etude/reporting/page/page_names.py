"""A page is for sharing, so like a model card it names files without saying where they are."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

from etude.addresses import is_address
from etude.config.keys import Settings
from etude.files import expanded
from etude.reporting.names import Names
from etude.reporting.page.stored_run import StoredRun
from etude.summary import Finding

_NAME = r"""[^\s/\\'"`,;:()\[\]{}<>]"""  # a character of a file's name, as far as a sentence lets one tell
_OUTSIDE_A_WORD = r"(?<![\w./\\*~<-])"


class PageNames:
    """For all the runs on one page, so that two files of one name get two."""

    def __init__(self, runs: Sequence[StoredRun]) -> None:
        self._names = Names()
        known = [Path.cwd(), expanded("~"), *(run.path.absolute() for run in runs)]
        texts = {text for run in runs for text in _texts_in([run.settings, run.record.settings])}
        known += [Path(text) for text in texts if PurePath(text).is_absolute()]
        # A name with a space cannot be told from a sentence, so the runs' own folders are matched whole.
        places = {str(folder) for path in known for folder in (path, *path.parents) if folder.name}
        places |= set(filter(is_address, texts))
        starts = [re.escape(place) for place in sorted(places, key=len, reverse=True)]
        unknown = rf"(?:file://|[A-Za-z]:)?[/\\]{_NAME}+(?=[/\\]{_NAME})"
        self._path = re.compile(
            rf"{_OUTSIDE_A_WORD}(?:{'|'.join([*starts, unknown])})(?:[/\\]{_NAME}+)*(?![\w-])(?<!\.)"
        )

    def settings(self, run: StoredRun) -> Settings:
        return self._within(self._names.within(run.settings))

    def findings(self, findings: Iterable[Finding]) -> list[Finding]:
        """The reason why a run failed may name a file."""
        return [replace(finding, evidence=self.in_text(finding.evidence)) for finding in findings]

    def in_text(self, text: str) -> str:
        """A message, with a name for each absolute path in it."""
        return self._path.sub(lambda match: self._names.of(match[0]), text)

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
