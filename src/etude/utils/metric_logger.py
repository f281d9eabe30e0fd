"""The interface of whatever records a run's metrics: its files, TensorBoard, a tracker or the terminal."""

from collections.abc import Mapping
from typing import Any

from etude.utils.summary import Summary

Picture = Mapping[str, Any]  # panels by title, each an array of [time, height] on one scale


class MetricLogger:
    """Receives a run's metrics from the trainer, on rank 0 only. Every method is optional."""

    def start(self, step: int, steps: int) -> None:
        """Prepare for training from `step` to `steps`, and discard whatever was logged for later steps."""

    def log_step(self, step: int, loss: float, tokens: int) -> None:
        """Note that a training step has ended. This is called for every step, so it must be quick."""

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        """Record training or evaluation metrics."""

    def log_details(self, step: int, details: Mapping[str, Any]) -> None:
        """Record an evaluation's results that are not numbers, such as samples or a confusion matrix."""

    def log_pictures(self, step: int, pictures: Mapping[str, Picture]) -> None:
        """Record an evaluation's pictures."""

    def flush(self) -> None:
        """Get all that was logged onto the disk, since a checkpoint is about to be written."""

    def finish(self, summary: Summary) -> None:
        """Record that the run has finished, paused or failed. Its `summary.json` is written next."""

    def close(self) -> None:
        """Release what the logger holds. This is called after a crash too."""
