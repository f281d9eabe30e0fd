"""`data.confidential`: whether messages may quote the user's data."""

from collections.abc import Iterator
from contextlib import contextmanager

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


def quoted(sample: str) -> str:
    """Every piece of the data that goes into a message passes through here."""
    return WITHHELD if _holders else sample
