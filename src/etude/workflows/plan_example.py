"""A training example on one line, with its targets marked."""

from collections.abc import Callable, Sequence
from itertools import groupby

from etude.objectives.illustration import Piece
from etude.reporting.text import one_line

_OPEN, _GIVES, _CLOSE, _GAP = "⟦", "→", "⟧", " … "
_OWN_MARKS = {ord(mark): f"\\u{ord(mark):04x}" for mark in (_OPEN, _CLOSE)}
_LONGEST, _LONGEST_RUN = 480, 240  # characters of the whole, and of one stretch or target


def marked(pieces: Sequence[Piece], highlight: Callable[[str], str]) -> str:
    """⟦text⟧ is learned as it stands; at ⟦text→target⟧ the model reads the one and is to give the other."""
    parts = [(_written(piece), piece.target is not None) for piece in _joined(pieces)]
    if sum(len(text) for text, _ in parts) > _LONGEST:
        start = max(2, _within(parts))  # one of any two is a target
        stop = len(parts) - _within(parts[start:][::-1])
        parts = [*parts[:start], *[(_GAP, False)] * (start < stop), *parts[stop:]]
    return "".join(highlight(text) if is_target else text for text, is_target in parts)


def _joined(pieces: Sequence[Piece]) -> list[Piece]:
    """Neighbours that are only read become one, and so do those that are learned as they stand."""
    joined = list[Piece]()
    for kind, run in groupby(pieces, lambda each: None if each.target is None else each.target == each.text):
        if kind is False:
            joined += run
        else:
            text = "".join(piece.text for piece in run)
            joined.append(Piece(text, text if kind else None))
    return joined


def _written(piece: Piece) -> str:
    if piece.target is None:
        return _shortened(piece.text)
    read = "" if piece.target == piece.text else _shortened(piece.text) + _GIVES
    return f"{_OPEN}{read}{_shortened(piece.target)}{_CLOSE}"


def _shortened(text: str) -> str:
    if len(text) > _LONGEST_RUN + len(_GAP):
        text = text[: _LONGEST_RUN // 2] + _GAP + text[-_LONGEST_RUN // 2 :]
    return one_line(text).translate(_OWN_MARKS)


def _within(parts: Sequence[tuple[str, bool]]) -> int:
    """How many of the first make half of the longest example. The one that passes that is among them."""
    total = 0
    for index, (text, _) in enumerate(parts):
        if total >= _LONGEST // 2:
            return index
        total += len(text)
    return len(parts)
