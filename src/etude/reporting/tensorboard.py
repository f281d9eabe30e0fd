"""Metrics for TensorBoard."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from etude.observer import Observer


class TensorBoard(Observer):
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writer: Any = None

    def started(self, step: int, steps: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.close()  # that of an earlier phase
        self._writer = SummaryWriter(str(self._folder), purge_step=step + 1, max_queue=1000, flush_secs=10)

    def recorded(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            if math.isfinite(value):
                self._writer.add_scalar(name, value, step)

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
