"""Naming the file that a fault was found in."""

from collections.abc import Iterator
from contextlib import contextmanager

from etude.errors import InputError, ModelError


@contextmanager
def blaming(place: object) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise ModelError(str(error) if str(error).startswith(str(place)) else f"{place}: {error}") from None
