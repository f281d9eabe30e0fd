"""`etude train RECIPE key=value ...`, with a display that takes turns instead of printing."""

import sys

from benchmarks.turns import end_turn
from etude.config.overrides import parse_overrides
from etude.engine.stopping import Signals
from etude.observer import Observer
from etude.workflows.recipes import recipe_with
from etude.workflows.train import train


class TakingTurns(Observer):
    def started(self, step: int, steps: int) -> None:
        end_turn(0)

    def stepped(self, step: int, loss: float, tokens: int) -> None:
        end_turn(tokens)


if __name__ == "__main__":
    train(recipe_with(sys.argv[1], parse_overrides(sys.argv[2:])), True, TakingTurns(), Signals())
