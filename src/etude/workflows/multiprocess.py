"""Running a verb in several processes: the leader prepares it, and tells the others what to do.

Using a model that is split over several processes, because it is too large for one device.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from etude.assembly.load_model import load_model, open_model
from etude.config.schema import ParallelConfig, TrainConfig
from etude.distributed.context import DistributedContext
from etude.distributed.device import own_cores, using
from etude.distributed.environment import under_torchrun
from etude.distributed.launch import local_world, torchrun_world
from etude.distributed.layouts import check_tensor
from etude.distributed.parallelize import repeated_blocks
from etude.errors import ConfigError, EtudeError, InputError, PausedEarly
from etude.inference.model import Model
from etude.utils.observer import Observer

WORKER = "etude.workflows.worker"
_KINDS: dict[str, Callable[[str], EtudeError]] = {
    "paused": PausedEarly,
    "input": InputError,
    "other": EtudeError,
}


@contextmanager
def others_waiting(world: DistributedContext) -> Iterator[None]:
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


def next_order(world: DistributedContext) -> Any:
    order = world.from_leader(None)
    if order and "failure" in order:
        world.part()
        raise _KINDS[order["failure"]](order["text"])
    return order


@contextmanager
def model_over(name: str, tensor: int, observer: Observer, headless: bool = False) -> Iterator["Shared"]:
    """Under torchrun every process comes here; otherwise this one starts the others."""
    if tensor < 1:
        raise ConfigError(f"tensor is {tensor}, but should be at least 1.")
    if tensor == 1:
        model = load_model(name, observer, headless=headless)
        yield Shared(model, DistributedContext(model.network.device))
        return
    model = open_model(name, observer)
    check_tensor(tensor, model.network.architecture)
    with ExitStack() as stack:
        world = stack.enter_context(
            torchrun_world("auto") if under_torchrun() else local_world(tensor, "auto", WORKER)
        )
        if world.size != tensor:
            world.part()
            raise ConfigError(f"--tensor {tensor}, but torchrun started {world.size} processes.")
        source = world.from_leader({"verb": "serve", "model": model.source})["model"]
        if source != model.source:  # the run has saved again since the leader looked
            model = open_model(source, observer)
        yield Shared(stack.enter_context(_split(model, world)), world)
        if not under_torchrun():
            world.from_leader(None)


@dataclass(frozen=True)
class Shared:
    model: Model
    world: DistributedContext

    def agree(self, verb: str, **arguments: Any) -> dict[str, Any]:
        """The leader's arguments. Workers that it started call the verb with them, as it is about to."""
        return self.world.from_leader({"verb": verb, "arguments": arguments})["arguments"]


def serve(name: str, world: DistributedContext, verbs: dict[str, Any]) -> None:
    """A worker's part."""
    with _split(open_model(name, Observer()), world) as model:
        while order := next_order(world):
            verbs[order["verb"]](model, **order["arguments"])


@contextmanager
def _split(model: Model, world: DistributedContext) -> Iterator[Model]:
    from etude.distributed.fsdp import Splitter

    parallel = ParallelConfig(tensor=world.size)
    with (
        own_cores(world, None),
        using(world.device, TrainConfig(), 1 if under_torchrun() else world.size, frugal=True),
    ):
        meshes = world.arranged(parallel).meshes
        Splitter(model.network, parallel, meshes, world.device).split(repeated_blocks(model.network))
        yield replace(model, network=model.network.eval())
