"""Held-out documents and rows that the training data has too: which to leave out, and what to say of them."""

from typing import NamedTuple

from etude.observer import Observer

HELD_OUT = {"valid": "validation", "test": "test"}


def can_spare(copies: float, total: float) -> bool:
    """Whether a training source gives up its copies of what the held-out files have.

    If they are most of it, the user means to score the training data, and would be left with little else.
    """
    return 2 * copies <= total


class Copies(NamedTuple):
    left_out: int  # of training
    trained_on: dict[str, tuple[int, int]]  # by split: how many of its own have been trained on, of how many

    def warn(self, observer: Observer, things: str, examples: dict[str, str] | None = None) -> None:
        """`things` is the plural of what was counted. `examples` has the place of one in each split."""
        if self.left_out:
            observer.warn(
                f"{self.left_out:,} training {things} are held-out data too, and are not trained on"
            )
        for split, (repeats, total) in self.trained_on.items():
            if repeats:
                example = f", such as {examples[split]}" if examples else ""
                observer.warn(
                    f"{repeats:,} of {total:,} {HELD_OUT[split]} {things} also occur in the training data"
                    f"{example}, so the scores will flatter the model"
                )
