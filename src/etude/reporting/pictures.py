"""Pictures of arrays, as PNG files and for TensorBoard."""

import io
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from etude.files import publishing_file, sweep
from etude.markers import PICTURE_NAME
from etude.observer import Observer, Picture
from etude.reporting.tensorboard import TensorBoard

_PANEL = 800, 160
_TITLE_HEIGHT = 20
_RAMP = (
    (0, 0, 0),
    (80, 20, 120),
    (180, 55, 120),
    (250, 135, 95),
    (255, 255, 200),
)  # each lighter than the last


class Pictures(Observer):
    def __init__(self, folder: Path | None, board: TensorBoard) -> None:
        """There is a folder only if the objective says that it draws."""
        self._folder, self._board = folder, board

    def started(self, step: int, steps: int) -> None:
        """Drop what a killed process drew after its last checkpoint."""
        if self._folder:
            for path in self._folder.glob("*.png"):
                if (own := re.fullmatch(PICTURE_NAME, path.name)) and int(own[1]) > step:
                    path.unlink()
            sweep(self._folder)

    def pictured(self, step: int, pictures: Mapping[str, Picture]) -> None:
        for name, picture in pictures.items():
            image, png = _drawn(picture), io.BytesIO()
            image.save(png, "PNG", compress_level=1)
            self._board.add_picture(step, name, png.getvalue(), image.size)
            if self._folder:
                self._folder.mkdir(exist_ok=True)
                with publishing_file(self._folder / _file_name(name, step)) as scratch:
                    scratch.write_bytes(png.getvalue())


def _file_name(key: str, step: int) -> str:
    """It must fit `PICTURE_NAME`, whatever an objective calls its picture."""
    split, _, name = key.partition("/")
    word = re.sub(r"\W", "_", name)
    return f"{split}-{word}-step-{step}.png"


def _drawn(picture: Picture) -> Any:
    """One panel under another, with time running to the right. A figure would take ten times as long."""
    from PIL import Image, ImageDraw

    (width, height), panels = _PANEL, {title: np.nan_to_num(values) for title, values in picture.items()}
    low, high = np.percentile(list(panels.values())[-1], [0.5, 99.5])
    image = Image.new("L", (width, len(panels) * (height + _TITLE_HEIGHT)))
    for index, (title, values) in enumerate(panels.items()):
        top = index * (height + _TITLE_HEIGHT)
        levels = (255 * (values.T[::-1].clip(low, high) - low) / (high - low or 1)).astype(np.uint8)
        image.paste(Image.fromarray(levels).resize(_PANEL, Image.Resampling.BOX), (0, top + _TITLE_HEIGHT))
        ImageDraw.Draw(image).text((4, top + 2), title, 255, font_size=14)
    places = np.linspace(0, len(_RAMP) - 1, 256)
    channels = [np.interp(places, range(len(_RAMP)), channel) for channel in zip(*_RAMP, strict=True)]
    image.putpalette(np.stack(channels, axis=1).astype(np.uint8).tobytes())
    return image
