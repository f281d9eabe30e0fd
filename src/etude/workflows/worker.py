"""A process that the leader started for `parallel.processes`: `python -m` this, PARENT PLACE."""

import sys

from etude.engine.stopping import Signals
from etude.errors import DivergedError
from etude.parallel.environment import collect_garbage_rarely, die_with_parent


def main() -> None:
    collect_garbage_rarely()
    die_with_parent(int(sys.argv[1]))
    with Signals() as signals:  # before the slow imports, during which a signal would be fatal
        from etude.parallel.launch import worker_world
        from etude.workflows.train import follow

        try:
            with worker_world(sys.argv[2]) as world:
                follow(world, signals)
        except DivergedError:
            pass  # the leader has the same error, and reports it


if __name__ == "__main__":
    main()
