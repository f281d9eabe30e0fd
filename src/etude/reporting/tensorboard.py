"""Metrics for TensorBoard."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from etude.observer import Observer, Picture
from etude.reporting.pictures import drawn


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

    def pictured(self, step: int, pictures: Mapping[str, Picture]) -> None:
        for name, picture in pictures.items():
            self._writer.add_image(name, np.asarray(drawn(picture)), step, dataformats="HWC")

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
