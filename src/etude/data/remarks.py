"""What a reader guessed or passed over, on its way to whoever asked for the file."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from etude.observer import Observer

Remark = tuple[Path, str]
_FILES_NAMED = 5
_kept: ContextVar[dict[Remark, None] | None] = ContextVar("remarks", default=None)


def remark(path: Path, text: str) -> None:
    """It must not quote the data: remarks are cached, and a confidential run may repeat them."""
    if (kept := _kept.get()) is not None:
        kept[path, text] = None


@contextmanager
def collecting() -> Iterator[dict[Remark, None]]:
    """In order, and each once, however often its file is opened."""
    kept: dict[Remark, None] = {}
    token = _kept.set(kept)
    try:
        yield kept
    finally:
        _kept.reset(token)


@contextmanager
def remarks_to(observer: Observer) -> Iterator[None]:
    with collecting() as kept:
        try:
            yield
        finally:  # a guess may be what explains an error
            tell(kept, observer)


def tell(remarks: Iterable[Remark], observer: Observer) -> None:
    """A folder of files that were all saved alike gets a few lines."""
    counts: Counter[str] = Counter()
    for path, text in remarks:
        counts[text] += 1
        if counts[text] <= _FILES_NAMED:
            observer.warn(f"{path}: {text}")
    for text, count in counts.items():
        if count > _FILES_NAMED:
            observer.warn(f"{count - _FILES_NAMED:,} more file(s): {text}")
