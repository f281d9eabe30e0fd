"""The step at which a run, or a phase of one, ends."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from etude.config.fields import settled
from etude.config.schema import EvalConfig, TrainConfig
from etude.data.order import Splits
from etude.engine.state import Progress

_VALIDATIONS, _MOST_STEPS_BETWEEN_VALIDATIONS = 5, 1000  # by default


@dataclass(frozen=True)
class Length:
    steps: int
    batch_size: int
    last_position: int | None = None  # where a run of whole epochs ends, in a short batch if need be

    @classmethod
    def of(cls, config: TrainConfig, splits: Splits[Any], progress: Progress) -> "Length":
        """The same from any step of a phase. A branch counts its parent's part of the data too."""
        batch_size = settled(config.batch_size)
        if config.steps is not None:
            return cls(progress.phase_start + config.steps, batch_size)
        if config.epochs is not None:
            examples = max(1, round(config.epochs * splits.train.epoch_size))
        else:
            examples = math.ceil(settled(config.tokens) / splits.tokens_per_example)
        steps = progress.step + math.ceil((examples - progress.cursor) / batch_size)
        return cls(steps, batch_size, None if config.epochs is None else examples)

    def validation_interval(self, config: EvalConfig, progress: Progress) -> int | Literal["epoch"]:
        if config.every is not None:
            return config.every
        steps = self.steps - progress.phase_start
        return min(math.ceil(steps / _VALIDATIONS), _MOST_STEPS_BETWEEN_VALIDATIONS)

    def positions_from(self, cursor: int) -> range:
        """Of the batch that begins there."""
        stop = cursor + self.batch_size
        return range(cursor, stop if self.last_position is None else min(stop, self.last_position))
