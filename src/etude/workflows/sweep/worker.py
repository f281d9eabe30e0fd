"""The program of a trial beside others: `python -m etude.workflows.sweep.worker PARENT_PID FILE`."""

import pickle
import sys
from pathlib import Path

from etude.distributed.environment import Signals, collect_garbage_rarely, die_with_parent


def main() -> None:
    """Run the recipe that the sweep wrote into the file, and write back any error."""
    collect_garbage_rarely()
    die_with_parent(int(sys.argv[1]))
    exchange = Path(sys.argv[2])
    recipe, minutes = pickle.loads(exchange.read_bytes())
    with Signals(minutes) as signals:  # before the slow imports, during which a signal would be fatal
        from etude.config.recipes import allow_user_code
        from etude.workflows.sweep.runner import run_trial
        from etude.workflows.train import TrainOptions

        allow_user_code(recipe.config())
        error = run_trial(recipe, TrainOptions(signals))
        exchange.write_bytes(pickle.dumps(error))


if __name__ == "__main__":
    main()
