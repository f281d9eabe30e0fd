"""Metrics and pictures for TensorBoard. The pictures are also kept as PNG files.

PyTorch's `SummaryWriter` would cost a thread, an event for each number, and the import of TensorFlow wherever
that is installed.
"""

import io
import math
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from etude.utils.files import PICTURE_NAME, atomic_file, remove, remove_partial_files
from etude.utils.metrics import MetricLogger, Picture

_OWN_FILE = re.compile(r"events\.out\.tfevents\.(\d+)\.(\d{9})")
# A record is an event's length and then the event, each followed by a checksum.
_LENGTH_BYTES, _CHECKSUM_BYTES = 8, 4
_PANEL_SIZE = 800, 160
_TITLE_HEIGHT = 20
# Each colour is lighter than the last.
_COLOUR_MAP = (0, 0, 0), (80, 20, 120), (180, 55, 120), (250, 135, 95), (255, 255, 200)


class _Record(NamedTuple):
    step: int
    is_test: bool  # the test comes after the last checkpoint, though at the same step
    content: bytes  # as the file has it


class TensorBoard(MetricLogger):
    """Writes a run's metrics to an event file in `folder`."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / _new_file_name([])

    def start(self, step: int, steps: int) -> None:
        """Remove what was recorded after `step`, which a kill or a rollback has undone.

        TensorBoard's default loader ignores START events, and drops a point only when the same metric comes
        again at that step or an earlier one. So the events that stand are written anew, to a file of another
        name, which a server that is already running reads as such a repetition.
        """
        self._folder.mkdir(exist_ok=True)
        remove_partial_files(self._folder)
        earlier = sorted(path for path in self._folder.iterdir() if _OWN_FILE.fullmatch(path.name))
        standing, any_undone = _records_up_to(step, earlier)
        self._path = self._folder / _new_file_name(earlier)
        with atomic_file(self._path) as scratch, scratch.open("wb") as file:
            _write_event(file, 0, file_version="brain.Event:2")
            # The loader in Python drops what it has read from the step of a START on.
            _write_event(file, 0 if any_undone else step + 1, session_log={"status": "START"})
            if any_undone:
                file.writelines(record.content for record in standing)
        if any_undone:
            for path in earlier:
                remove(path)

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        values = [
            {"tag": name, "simple_value": value} for name, value in metrics.items() if math.isfinite(value)
        ]
        self._add(step, summary={"value": values})

    def add_picture(self, step: int, name: str, png: bytes, size: tuple[int, int]) -> None:
        """Record a PNG image, whose `size` is its width and height."""
        image = {"width": size[0], "height": size[1], "colorspace": 3, "encoded_image_string": png}
        self._add(step, summary={"value": [{"tag": name, "image": image}]})

    def _add(self, step: int, **content: Any) -> None:
        with self._path.open("ab") as file:
            _write_event(file, step, **content)


def _new_file_name(earlier: Sequence[Path]) -> str:
    """Return a name that sorts after the `earlier` ones on any clock, since files are read in that order."""
    latest = max((int("".join(path.name.split(".")[-2:])) for path in earlier), default=0)
    seconds, nanoseconds = divmod(max(time.time_ns(), latest + 1), 10**9)
    return f"events.out.tfevents.{seconds}.{nanoseconds:09}"


def _write_event(file: BinaryIO, step: int, **content: Any) -> None:
    from tensorboard.compat.proto.event_pb2 import Event  # type: ignore[import-untyped]
    from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore[import-untyped]

    RecordWriter(file).write(Event(wall_time=time.time(), step=step, **content).SerializeToString())


def _records_up_to(step: int, paths: Sequence[Path]) -> tuple[list[_Record], bool]:
    """Return the metrics and pictures in these files that stand at `step`, and whether there were others."""
    records: list[_Record] = []
    total = 0
    for path in paths:
        for event, content in _read_events(path):
            if event.HasField("session_log"):  # an earlier restart, which undid the steps from its own on
                while records and records[-1].step >= event.step:
                    records.pop()
            elif event.HasField("summary"):
                is_test = any(value.tag.startswith("test/") for value in event.summary.value)
                records.append(_Record(event.step, is_test, content))
                total += 1
    standing = [record for record in records if record.step <= step and not record.is_test]
    return standing, len(standing) < total


def _read_events(path: Path) -> Iterator[tuple[Any, bytes]]:
    """Yield each event with its whole record, up to one that a kill has cut short.

    TensorBoard's own reader would compute every checksum in Python, or import TensorFlow.
    """
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
    from tensorboard.compat.proto.event_pb2 import Event

    content, start = path.read_bytes(), 0
    while start < len(content):
        first = start + _LENGTH_BYTES + _CHECKSUM_BYTES
        last = first + int.from_bytes(content[start : start + _LENGTH_BYTES], "little")
        end = last + _CHECKSUM_BYTES
        if end > len(content):
            return
        try:
            event = Event.FromString(content[first:last])
        except DecodeError:
            return
        yield event, content[start:end]
        start = end


class Pictures(MetricLogger):
    """Draws an evaluation's arrays for TensorBoard, and into `folder` if the objective says that it draws."""

    def __init__(self, folder: Path | None, board: TensorBoard) -> None:
        self._folder, self._board = folder, board

    def start(self, step: int, steps: int) -> None:
        """Drop what a killed process drew after its last checkpoint."""
        if self._folder:
            for path in self._folder.glob("*.png"):
                name = re.fullmatch(PICTURE_NAME, path.name)
                if name and int(name[1]) > step:
                    remove(path)
            remove_partial_files(self._folder)

    def log_pictures(self, step: int, pictures: Mapping[str, Picture]) -> None:
        for name, picture in pictures.items():
            image, png = _draw(picture), io.BytesIO()
            image.save(png, "PNG", compress_level=1)
            self._board.add_picture(step, name, png.getvalue(), image.size)
            if self._folder:
                self._folder.mkdir(exist_ok=True)
                split, _, title = name.partition("/")
                word = re.sub(r"\W", "_", title)  # to fit `PICTURE_NAME`, whatever an objective calls it
                with atomic_file(self._folder / f"{split}-{word}-step-{step}.png") as scratch:
                    scratch.write_bytes(png.getvalue())


def _draw(picture: Picture) -> Any:
    """Draw the panels one under another, with time running to the right."""
    from PIL import Image, ImageDraw

    (width, height), panels = _PANEL_SIZE, {title: np.nan_to_num(values) for title, values in picture.items()}
    low, high = np.percentile(list(panels.values())[-1], [0.5, 99.5])
    image = Image.new("L", (width, len(panels) * (height + _TITLE_HEIGHT)))
    for index, (title, values) in enumerate(panels.items()):
        top = index * (height + _TITLE_HEIGHT)
        levels = (255 * (values.T[::-1].clip(low, high) - low) / (high - low or 1)).astype(np.uint8)
        panel = Image.fromarray(levels).resize(_PANEL_SIZE, Image.Resampling.BOX)
        image.paste(panel, (0, top + _TITLE_HEIGHT))
        ImageDraw.Draw(image).text((4, top + 2), title, 255, font_size=14)
    places = np.linspace(0, len(_COLOUR_MAP) - 1, 256)
    channels = [np.interp(places, range(len(_COLOUR_MAP)), channel) for channel in np.transpose(_COLOUR_MAP)]
    image.putpalette(np.stack(channels, axis=1).astype(np.uint8).tobytes())
    return image
