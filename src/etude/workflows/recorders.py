"""The observers that keep a run's files, and those that tell other programs of it."""

from typing import Any

from etude.config.schema import Config
from etude.engine.history import History
from etude.engine.metrics_file import MetricsFiles
from etude.engine.run_folder import RunFolder
from etude.markers import PICTURES
from etude.objectives.base import Objective
from etude.observer import Observer, Observers
from etude.reporting.model_card import ModelCard
from etude.reporting.page import ReportFile
from etude.reporting.pictures import Pictures
from etude.reporting.tensorboard import TensorBoard
from etude.reporting.trackers import check_trackers, trackers_for


def check_recorders(config: Config) -> None:
    """Before any work is done."""
    check_trackers(config.log)


def recorders(objective: Objective[Any, Any], folder: RunFolder, display: Observer) -> list[Observer]:
    """The trackers and the report read what those before them write. `display` hears of their troubles."""
    history, board = History(folder.history_file), TensorBoard(folder.tensorboard)
    return [
        MetricsFiles(folder.metrics_file, folder.details_file),
        history,
        board,
        Pictures(folder.path / PICTURES if objective.draws else None, board),
        ModelCard(folder, objective),
        *trackers_for(objective.setup.config, folder, Observers([history, display])),
        ReportFile(folder, display),
    ]
