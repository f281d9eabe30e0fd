"""The README.md of a model's folder. It reads no clock, so the same run always has the same card."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from etude.engine.run_folder import RunFolder
from etude.files import remove_own, write_files
from etude.hub.convert import config_of
from etude.hub.lora_folder import FOLDER as LORA_FOLDER
from etude.markers import MODEL_CARD, is_sealed, sealed
from etude.objectives.base import Objective
from etude.observer import Observer
from etude.reporting.model_card.contents import contents_of
from etude.reporting.model_card.markdown import front_matter
from etude.reporting.model_card.origin import Origin
from etude.summary import Summary

_THEIR_CARD = "README.source.md"


class ModelCard(Observer):
    def __init__(self, folder: RunFolder, objective: Objective[Any, Any]) -> None:
        """It keeps no objective, whose memory must be free when its phase ends."""
        network = objective.networks()["model"]
        self._run, self._data = folder, objective.setup.corpus.describe()
        self._merged = config_of(network) if network.lora else None

    def exported(self, name: str, folder: Path, summary: Summary) -> None:
        if (folder / MODEL_CARD).exists():  # a user's objective has written its own
            return
        origin = Origin.of_run(
            self._run.record(), summary, self._data, is_main=name in ("model", LORA_FOLDER)
        )
        write_card(folder, origin, self._merged if name == LORA_FOLDER else None)
        keep_users_card(self._run.path / name, folder)


def write_card(folder: Path, origin: Origin, merged: Mapping[str, Any] | None = None) -> None:
    """Last of a folder's files. An adapter has no config, and comes with that of the `merged` model."""
    contents = contents_of(folder, merged)
    metadata = {
        "library_name": contents.library,
        "pipeline_tag": contents.pipeline,
        "base_model": origin.base_model,
        "tags": ["etude"],
    }
    parts = [front_matter({key: value for key, value in metadata.items() if value}), *contents.paragraphs]
    if (folder / _THEIR_CARD).is_file():
        parts.append(f"The model that this was exported from has [a card of its own]({_THEIR_CARD}).")
    parts += [f"## {title}\n\n{text}" for title, text in origin.sections.items()]
    write_files(folder, {MODEL_CARD: sealed("\n\n".join(parts) + "\n")})


def copy_users_card(source: Path, folder: Path) -> None:
    """It may have a licence, but need not be true of an export, and so goes beside the export's own."""
    for path in (source / MODEL_CARD, source / _THEIR_CARD):
        if path.is_file() and not is_sealed(path):
            (folder / _THEIR_CARD).write_bytes(path.read_bytes())
            return


def keep_users_card(replaced: Path, folder: Path) -> None:
    """Before `folder` is published as `replaced`, which would take any README.md there for an old card."""
    if (replaced / MODEL_CARD).exists() and not is_sealed(replaced / MODEL_CARD):
        remove_own(replaced, lambda name: name != MODEL_CARD and (folder / name).exists())
