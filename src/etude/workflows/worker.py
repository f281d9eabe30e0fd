"""A process that the leader started: `python -m` this, PARENT PLACE."""

import sys

from etude.distributed.environment import collect_garbage_rarely, die_with_parent
from etude.errors import EtudeError, ProcessError
from etude.training.signals import Signals


def main() -> None:
    collect_garbage_rarely()
    die_with_parent(int(sys.argv[1]))
    with Signals() as signals:  # before the slow imports, during which a signal would be fatal
        from etude.distributed.launch import join_as_worker
        from etude.workflows.evaluate import score
        from etude.workflows.generate import follow_generation
        from etude.workflows.multiprocess import receive_command, serve_commands
        from etude.workflows.train import TrainOptions, train_as_worker

        try:
            with join_as_worker(sys.argv[2]) as world:
                order = receive_command(world)
                if order["verb"] == "train":
                    train_as_worker(order, world, TrainOptions(signals))
                else:
                    serve_commands(order["model"], world, {"eval": score, "generate": follow_generation})
        except EtudeError as error:  # the leader has been told, and reports it unless it is the cause
            sys.exit(
                f"Error: {error}" if isinstance(error, ProcessError) and error.local else error.exit_status
            )


if __name__ == "__main__":
    main()
