"""Pictures of arrays, as PNG files."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from etude.files import publishing_file, sweep
from etude.markers import PICTURE_NAME
from etude.observer import Observer, Picture

_PANEL = 800, 160
_TITLE_HEIGHT = 20


class PictureFiles(Observer):
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def started(self, step: int, steps: int) -> None:
        """Drop what a killed process drew after its last checkpoint."""
        for path in self._folder.glob("*.png"):
            if (own := re.fullmatch(PICTURE_NAME, path.name)) and int(own[1]) > step:
                path.unlink()
        sweep(self._folder)

    def pictured(self, step: int, pictures: Mapping[str, Picture]) -> None:
        self._folder.mkdir(exist_ok=True)
        for name, picture in pictures.items():
            with publishing_file(self._folder / f"{name.replace('/', '-')}-step-{step}.png") as scratch:
                drawn(picture).save(scratch, "PNG", compress_level=1)


def drawn(picture: Picture) -> Any:
    """One panel under another, with time running to the right. A figure would take ten times as long."""
    from matplotlib import colormaps
    from PIL import Image, ImageDraw

    (width, height), last = _PANEL, np.nan_to_num(list(picture.values())[-1])
    low, high = np.percentile(last, [0.5, 99.5])
    image = Image.new("RGB", (width, len(picture) * (height + _TITLE_HEIGHT)), "white")
    for index, (title, values) in enumerate(picture.items()):
        top = index * (height + _TITLE_HEIGHT)
        colours = colormaps["magma"]((values.T[::-1] - low) / (high - low or 1), bytes=True)[..., :3]
        image.paste(Image.fromarray(colours).resize(_PANEL, Image.Resampling.BOX), (0, top + _TITLE_HEIGHT))
        ImageDraw.Draw(image).text((4, top + 2), title, "black", font_size=14)
    return image
