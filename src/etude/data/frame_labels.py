"""A cell that labels each frame of a recording."""

from collections.abc import Sequence
from typing import Any

from etude.data.labels import label_text
from etude.data.rows import Row, as_list, brief, is_blank

_SLACK = 3  # aligners that keep only whole windows give two or three frames fewer


def has_frame_labels(cells: Sequence[Any], frames: Sequence[int]) -> bool:
    """Whether they are lists; or for the most part words, about as many as the frames."""
    if any(as_list(cell) is not None for cell in cells):
        return True
    counts = (len(str(cell).split()) for cell in cells)
    wordy = sum(count > max(_SLACK, own / 4) for count, own in zip(counts, frames, strict=True))
    return 2 * wordy > len(cells)


def frame_labels(row: Row, column: str, frames: int, rate: int) -> list[str | None]:
    """From a label for each frame, or from spans of [start, end, label] in seconds. None is unlabelled."""
    items = as_list(cell := row.value(column))
    items = str(cell).split() if items is None else items
    if all(isinstance(item, list | tuple | dict) for item in items):
        return _from_spans(row, items, frames, rate)
    if abs(missing := frames - len(items)) > _SLACK:
        raise row.error(
            f"{column!r} has {len(items):,} labels, but the recording has {frames:,} frames, {rate} a "
            "second. Give one for each, or spans of [start, end, label] in seconds"
        )
    labels = [None if is_blank(item) else label_text(item, row) for item in items]
    return [*[None] * (missing // 2), *labels, *[None] * missing][:frames]


def _from_spans(row: Row, spans: Sequence[Any], frames: int, rate: int) -> list[str | None]:
    labels: list[str | None] = [None] * frames
    for span in spans:
        try:
            start, end, label = (
                (span[key] for key in ("start", "end", "label")) if isinstance(span, dict) else span
            )
            first, last = (round(float(seconds) * rate) for seconds in (start, end))
        except (KeyError, TypeError, ValueError, OverflowError):
            raise row.error(f"{brief(span)} is not a span of [start, end, label]") from None
        if not 0 <= first <= last <= frames + _SLACK:
            raise row.error(
                f"the span {brief(span)} is not within the recording's {frames / rate:.2f} seconds"
            )
        labels[first:last] = [label_text(label, row)] * len(labels[first:last])
    return labels
