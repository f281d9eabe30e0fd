"""Telling of a fault: the file that it was found in, and what a library said of it."""

from collections.abc import Iterator
from contextlib import contextmanager

from etude.errors import InputError, ModelError


@contextmanager
def blaming(place: object) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise ModelError(str(error) if str(error).startswith(str(place)) else f"{place}: {error}") from None


def first_line(error: BaseException) -> str:
    """Libraries go on for pages."""
    return str(error).strip().partition("\n")[0]
