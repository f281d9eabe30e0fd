"""The errors that a user can act on, which the command line prints without a traceback."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class EtudeError(Exception):
    """The base of Etude's errors. `exit_status` is what the command exits with."""

    exit_status = 1
    local = False  # whether only the rank that raised it knows of it, and so has to print it


class InputError(EtudeError):
    """Bad input or configuration. The message names the file, row or key, and the remedy."""

    exit_status = 2


class ConfigError(InputError):
    """A key or its value is wrong."""


class DataError(InputError):
    """A data file is missing, unreadable or unusable."""


class ModelError(InputError):
    """A model, tokenizer or checkpoint is missing, damaged or unsupported."""


class DivergedError(EtudeError):
    """The loss or the weights stopped being finite."""

    exit_status = 3


class ProcessError(EtudeError):
    """Another rank of the run died, hung or failed. The message names it."""

    local = True


class OutOfMemoryError(EtudeError):
    """Training does not fit, and no smaller micro-batch can be tried in this process."""

    local = True


class PausedEarly(EtudeError):
    """A signal came while the data was being prepared, when there was nothing to save."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the choice nearest to `word`, or all choices if none is near."""
    choices = list(choices)
    nearest = get_close_matches(word, choices, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(choices)}."


@contextmanager
def error_context(place: object) -> Iterator[None]:
    """Re-raise any `InputError` as a `ModelError` whose message starts with `place`, such as a file."""
    try:
        yield
    except InputError as error:
        raise ModelError(str(error) if str(error).startswith(str(place)) else f"{place}: {error}") from None


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, since a library's may go on for pages."""
    return str(error).strip().partition("\n")[0]
