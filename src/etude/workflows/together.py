"""Running a verb in several processes: the leader prepares it, and tells the others what to do."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from etude.errors import EtudeError, InputError, PausedEarly
from etude.parallel.world import World

WORKER = "etude.workflows.worker"
_KINDS: dict[str, Callable[[str], EtudeError]] = {
    "paused": PausedEarly,
    "input": InputError,
    "other": EtudeError,
}


@contextmanager
def others_waiting(world: World) -> Iterator[None]:
    """Around the leader's work while the others are in `next_order`. If it fails, they do."""
    try:
        yield
    except Exception as error:
        if world.pulse.failure is None:
            kind = (
                "paused"
                if isinstance(error, PausedEarly)
                else "input"
                if isinstance(error, InputError)
                else "other"
            )
            world.from_leader({"failure": kind, "text": str(error)})
            world.part()
        raise


def next_order(world: World) -> Any:
    order = world.from_leader(None)
    if order and "failure" in order:
        world.part()
        raise _KINDS[order["failure"]](order["text"])
    return order
