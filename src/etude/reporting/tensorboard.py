"""Metrics and pictures for TensorBoard.

PyTorch's `SummaryWriter` would cost a thread, an event for each number, and the import of TensorFlow
wherever that is installed.
"""

import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from etude.observer import Observer


class TensorBoard(Observer):
    def __init__(self, folder: Path) -> None:
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)  # files are read in the order of their names
        self._path = folder / f"events.out.tfevents.{seconds}.{nanoseconds:09}"

    def started(self, step: int, steps: int) -> None:
        """TensorBoard drops what it has read from the step of a START on."""
        self._path.parent.mkdir(exist_ok=True)
        self._add(step + 1, file_version="brain.Event:2")
        self._add(step + 1, session_log={"status": "START"})

    def recorded(self, step: int, metrics: Mapping[str, float]) -> None:
        values = [
            {"tag": name, "simple_value": value} for name, value in metrics.items() if math.isfinite(value)
        ]
        self._add(step, summary={"value": values})

    def add_picture(self, step: int, name: str, png: bytes, size: tuple[int, int]) -> None:
        image = {"width": size[0], "height": size[1], "colorspace": 3, "encoded_image_string": png}
        self._add(step, summary={"value": [{"tag": name, "image": image}]})

    def _add(self, step: int, **content: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event  # type: ignore[import-untyped]
        from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore[import-untyped]

        with self._path.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), step=step, **content).SerializeToString())
