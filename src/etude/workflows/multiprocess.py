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
from etude.distributed.device import configure_torch, pin_cores
from etude.distributed.environment import under_torchrun
from etude.distributed.launch import join_torchrun, launch_local
from etude.distributed.layouts import check_tensor_parallel
from etude.distributed.parallelize import repeated_blocks
from etude.errors import ConfigError, EtudeError, InputError, PausedEarly
from etude.inference.model import Model
from etude.utils.logging import silenced

WORKER = "etude.workflows.worker"
_KINDS: dict[str, Callable[[str], EtudeError]] = {
    "paused": PausedEarly,
    "input": InputError,
    "other": EtudeError,
}


@contextmanager
def broadcast_failure(world: DistributedContext) -> Iterator[None]:
    """Around the leader's work while the others are in `receive_command`. If it fails, they do."""
    try:
        yield
    except Exception as error:
        if world.heartbeat.failure is None:
            kind = (
                "paused"
                if isinstance(error, PausedEarly)
                else "input"
                if isinstance(error, InputError)
                else "other"
            )
            world.broadcast({"failure": kind, "text": str(error)})
            world.agree_to_exit()
        raise


def receive_command(world: DistributedContext) -> Any:
    order = world.broadcast(None)
    if order and "failure" in order:
        world.agree_to_exit()
        raise _KINDS[order["failure"]](order["text"])
    return order


@contextmanager
def open_parallel_model(name: str, tensor: int, headless: bool = False) -> Iterator["SharedModel"]:
    """Under torchrun every process comes here; otherwise this one starts the others."""
    if tensor < 1:
        raise ConfigError(f"tensor is {tensor}, but should be at least 1.")
    if tensor == 1:
        model = load_model(name, headless=headless)
        yield SharedModel(model, DistributedContext(model.network.device))
        return
    model = open_model(name)
    check_tensor_parallel(tensor, model.network.architecture)
    with ExitStack() as stack:
        world = stack.enter_context(
            join_torchrun("auto") if under_torchrun() else launch_local(tensor, "auto", WORKER)
        )
        if world.world_size != tensor:
            world.agree_to_exit()
            raise ConfigError(f"--tensor {tensor}, but torchrun started {world.world_size} processes.")
        source = world.broadcast({"verb": "serve", "model": model.source})["model"]
        if source != model.source:  # the run has saved again since the leader looked
            model = open_model(source)
        yield SharedModel(stack.enter_context(_split(model, world)), world)
        if not under_torchrun():
            world.broadcast(None)


@dataclass(frozen=True)
class SharedModel:
    model: Model
    context: DistributedContext

    def broadcast_call(self, verb: str, **arguments: Any) -> dict[str, Any]:
        """The leader's arguments. Workers that it started call the verb with them, as it is about to."""
        return self.context.broadcast({"verb": verb, "arguments": arguments})["arguments"]


def serve_commands(name: str, world: DistributedContext, verbs: dict[str, Any]) -> None:
    """A worker's part."""
    with silenced(), _split(open_model(name), world) as model:
        while order := receive_command(world):
            verbs[order["verb"]](model, **order["arguments"])


@contextmanager
def _split(model: Model, world: DistributedContext) -> Iterator[Model]:
    from etude.distributed.fsdp import ModelSharder

    parallel = ParallelConfig(tensor=world.world_size)
    with (
        pin_cores(world, None),
        configure_torch(
            world.device, TrainConfig(), 1 if under_torchrun() else world.world_size, frugal=True
        ),
    ):
        meshes = world.with_meshes(parallel).meshes
        ModelSharder(model.network, parallel, meshes, world.device).shard(repeated_blocks(model.network))
        yield replace(model, network=model.network.eval())
