"""How long a run is, in steps."""

import math
from dataclasses import dataclass
from typing import Any

from etude.config.fields import settled
from etude.config.schema import TrainConfig
from etude.data.order import Splits


@dataclass(frozen=True)
class Length:
    steps: int
    batch_size: int
    last_position: int | None = None  # where a run of whole epochs ends, in a short batch if need be

    @classmethod
    def of(cls, config: TrainConfig, splits: Splits[Any], step: int = 0, cursor: int = 0) -> "Length":
        """The same from any `step` of a run. A branch counts its parent's part of the data too."""
        batch_size = settled(config.batch_size)
        if config.steps is not None:
            return cls(config.steps, batch_size)
        if config.epochs is not None:
            examples = max(1, round(config.epochs * splits.train.epoch_size))
        else:
            examples = math.ceil(settled(config.tokens) / splits.tokens_per_example)
        steps = step + math.ceil((examples - cursor) / batch_size)
        return cls(steps, batch_size, None if config.epochs is None else examples)

    def examples_from(self, cursor: int) -> int:
        return (
            self.batch_size
            if self.last_position is None
            else min(self.batch_size, self.last_position - cursor)
        )
