"""A stored config names whole paths, and its project may since have moved."""

import os
from glob import iglob
from pathlib import Path

from etude.addresses import is_address
from etude.config.keys import DATA_KEYS, Settings
from etude.config.schema import Config


def data_moved_with(config: Config, run: Path) -> Settings:
    """The data keys whose files are gone from their place, and lie beside `run` as they did beside `out`."""

    def followed(path: str) -> str:
        if not config.out or is_address(path) or _is_there(path):
            return path
        try:
            beside = os.path.normpath(run.absolute() / os.path.relpath(path, config.out))
        except ValueError:  # they were on two drives
            return path
        return beside if _is_there(beside) else path

    moved: Settings = {}
    for key in DATA_KEYS:
        if isinstance(sources := getattr(config.data, key.removeprefix("data.")), list):
            now = [source.model_copy(update={"path": followed(source.path)}) for source in sources]
            moved |= {key: [source.model_dump() for source in now]} if now != sources else {}
    return moved


def _is_there(path: str) -> bool:
    """As a file, a folder, a token store or a glob."""
    return Path(path).exists() or Path(f"{path}.idx").exists() or any(iglob(path, recursive=True))  # noqa: PTH207
