"""Finding the run that a starting model came from, for what a new run takes over from it."""

from pathlib import Path

from etude.engine.run_folder import RunFolder, is_export
from etude.markers import MANIFEST, holds_run


def run_that_made(model: Path) -> RunFolder | None:
    """Return the folder with that run's config and record: a checkpoint's own, or an export's parent.

    A model that has been copied or exported elsewhere has none.
    """
    model = model.absolute()
    if (model / MANIFEST).is_file():
        run = RunFolder(model)
        return run if run.config_file.is_file() else None
    run = RunFolder(model.parent)
    return run if holds_run(run.path) and model.name in filter(is_export, run.record().exports) else None
