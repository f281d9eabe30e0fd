"""`etude train RECIPE key=value ...`, with a display that takes turns instead of printing."""

import sys
from collections.abc import Mapping

from benchmarks.runs import pace
from benchmarks.turns import end_turn
from etude.config.recipes import parse_overrides, read_recipe
from etude.distributed.environment import Signals
from etude.utils.metrics import MetricLogger
from etude.workflows.train import TrainOptions, train


class TakingTurns(MetricLogger):
    def __init__(self, run_steps: int, rows: int) -> None:
        """A step counts as so many `rows`, or with 0 as its tokens."""
        self._stepped, self._rows = pace(run_steps), rows

    def start(self, step: int, steps: int) -> None:
        end_turn(0)

    def log_step(self, step: int, metrics: Mapping[str, float], tokens: int) -> None:
        self._stepped(self._rows or tokens)


if __name__ == "__main__":
    run_steps, rows, recipe, *settings = sys.argv[1:]
    options = TrainOptions(Signals(), TakingTurns(int(run_steps), int(rows)), overwrite=True)
    train(read_recipe(recipe, parse_overrides(settings)), options)
