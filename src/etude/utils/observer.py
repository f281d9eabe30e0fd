"""How work in progress is told to whoever is watching.

`data.confidential`: whether messages may quote the user's data.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from etude.utils.summary import Summary

Picture = Mapping[str, Any]  # panels by title, each an array of [time, height] on one scale


class Observer:
    """Every method is optional. Only the first process of a run has observers."""

    def note(self, message: str) -> None:
        """Something the user should know."""

    def warn(self, message: str) -> None:
        """Something the user may need to act on."""

    def counted(self, warning: str, count: int, total: int) -> None:
        """`count` of `total` things call for a warning, which has the fields `{count}` and `{total}`.

        An observer of work that is done in chunks adds these up, and warns once.
        """
        if count:
            self.warn(warning.format(count=count, total=total))

    def reworded(self, message: str) -> str:
        """As it would be shown, for a record that should say the same."""
        return message

    def working(self, task: str, done: int, total: int) -> None:
        """A task outside the training steps, such as tokenizing, has advanced."""

    def started(self, step: int, steps: int) -> None:
        """Training begins after `step`: anything recorded for later steps is void."""

    def stepped(self, step: int, loss: float, tokens: int) -> None:
        """A training step has ended."""

    def recorded(self, step: int, metrics: Mapping[str, float]) -> None:
        """Metrics were logged."""

    def described(self, step: int, details: Mapping[str, Any]) -> None:
        """An evaluation found more than numbers: samples, say, or a confusion matrix."""

    def pictured(self, step: int, pictures: Mapping[str, Picture]) -> None:
        """An evaluation has something to look at."""

    def flush(self) -> None:
        """A checkpoint is about to be written: what was recorded must now be on disk."""

    def exported(self, name: str, folder: Path, summary: Summary) -> None:
        """`folder` is about to become the run's `model`, or another of its exports. Files may be added."""

    def ended(self, summary: Summary) -> None:
        """The run has finished, paused or failed. Its `summary.json` is written next."""

    def close(self) -> None:
        """Nothing more will be reported."""


class Observers(Observer):
    """Passes each event on to several observers."""

    def __init__(self, members: Sequence[Observer]) -> None:
        self.members = members

    def note(self, message: str) -> None:
        for member in self.members:
            member.note(message)

    def warn(self, message: str) -> None:
        for member in self.members:
            member.warn(message)

    def working(self, task: str, done: int, total: int) -> None:
        for member in self.members:
            member.working(task, done, total)

    def started(self, step: int, steps: int) -> None:
        for member in self.members:
            member.started(step, steps)

    def stepped(self, step: int, loss: float, tokens: int) -> None:
        for member in self.members:
            member.stepped(step, loss, tokens)

    def recorded(self, step: int, metrics: Mapping[str, float]) -> None:
        for member in self.members:
            member.recorded(step, metrics)

    def described(self, step: int, details: Mapping[str, Any]) -> None:
        for member in self.members:
            member.described(step, details)

    def pictured(self, step: int, pictures: Mapping[str, Picture]) -> None:
        for member in self.members:
            member.pictured(step, pictures)

    def flush(self) -> None:
        for member in self.members:
            member.flush()

    def exported(self, name: str, folder: Path, summary: Summary) -> None:
        for member in self.members:
            member.exported(name, folder, summary)

    def ended(self, summary: Summary) -> None:
        for member in self.members:
            member.ended(summary)

    def close(self) -> None:
        for member in self.members:
            member.close()


class Warnings(Observer):
    """Keeps them, for an observer that does not exist yet."""

    def __init__(self) -> None:
        self.messages: list[str] = []

    def warn(self, message: str) -> None:
        self.messages.append(message)


WITHHELD = "[withheld]"
_holders: list[object] = []  # not a context variable, which the threads that read files would not inherit


@contextmanager
def confidential(wanted: bool) -> Iterator[None]:
    holder = [object()] * wanted
    _holders.extend(holder)
    try:
        yield
    finally:
        for own in holder:
            _holders.remove(own)


def quote_data(sample: str) -> str:
    """Every piece of the data that goes into a message passes through here."""
    return WITHHELD if _holders else sample
