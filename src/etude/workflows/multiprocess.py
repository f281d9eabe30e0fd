"""Commands on several ranks: how rank 0 directs the others, and `--tensor` for a model that is only run."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from etude.assembly.load_model import load_model, open_model
from etude.config.schema import ParallelConfig, TrainConfig
from etude.distributed.context import DistributedContext
from etude.distributed.device import configure_torch, find_device, inference_dtype, pin_cores
from etude.distributed.environment import under_torchrun
from etude.distributed.launch import join_torchrun, launch_local
from etude.distributed.layouts import check_tensor_parallel
from etude.distributed.parallelize import repeated_blocks
from etude.errors import ConfigError, EtudeError, InputError, PausedEarly
from etude.inference.model import Model
from etude.inference.precision import autocast_passes
from etude.model.frozen import find_frozen_matrices, narrow
from etude.utils.logging import silenced

WORKER = "etude.workflows.worker"
_ERRORS: dict[str, type[EtudeError]] = {"paused": PausedEarly, "input": InputError, "other": EtudeError}


@dataclass(frozen=True)
class SharedModel:
    """A model that all the ranks of `context` run together."""

    model: Model
    context: DistributedContext

    def broadcast_call(self, name: str, **arguments: Any) -> dict[str, Any]:
        """Return rank 0's arguments for the command `name`, which workers that it started then run too."""
        return self.context.broadcast({"name": name, "arguments": arguments})["arguments"]


@contextmanager
def open_parallel_model(
    name: str, tensor: int, quantize: str | None, precision: str, headless: bool = False
) -> Iterator[SharedModel]:
    """Load a model, tensor-parallel over `tensor` ranks.

    Under torchrun every rank comes here. Otherwise this process starts the others.
    """
    if tensor < 1:
        raise ConfigError(f"tensor is {tensor}, but should be at least 1.")
    if tensor == 1:
        model = load_model(name, headless=headless, quantize=quantize, precision=precision)
        yield SharedModel(model, DistributedContext(model.network.device))
        return
    inference_dtype(precision, find_device())  # to refuse an unknown one before any rank starts
    model = open_model(name, quantize=quantize)
    check_tensor_parallel(tensor, model.network.architecture)
    with ExitStack() as stack:
        context = stack.enter_context(
            join_torchrun("auto") if under_torchrun() else launch_local(tensor, "auto", WORKER)
        )
        if context.world_size != tensor:
            context.agree_to_exit()
            raise ConfigError(f"--tensor {tensor}, but torchrun started {context.world_size} processes.")
        command = {"name": "serve", "model": model.source, "quantize": quantize, "precision": precision}
        source = context.broadcast(command)["model"]
        if source != model.source:  # the run has saved again since rank 0 looked
            model = open_model(source, quantize=quantize)
        yield SharedModel(stack.enter_context(_shard_model(model, precision, context)), context)
        if not under_torchrun():
            context.broadcast(None)


def serve_commands(
    name: str, quantize: str | None, precision: str, context: DistributedContext, handlers: dict[str, Any]
) -> None:
    """As a worker, load this rank's shard of a model, and run rank 0's commands on it until it ends."""
    with silenced(), _shard_model(open_model(name, quantize=quantize), precision, context) as model:
        while command := receive_command(context):
            handlers[command["name"]](model, **command["arguments"])


@contextmanager
def _shard_model(model: Model, precision: str, context: DistributedContext) -> Iterator[Model]:
    from etude.distributed.fsdp import ModelSharder

    parallel = ParallelConfig(tensor=context.world_size)
    sharing = 1 if under_torchrun() else context.world_size
    with pin_cores(context, None), configure_torch(context.device, TrainConfig(), sharing, frugal=True):
        network, meshes = model.network, context.with_meshes(parallel).meshes
        dtype = inference_dtype(precision, context.device)
        narrow(network, dtype)
        frozen = find_frozen_matrices(network, trains=False)
        ModelSharder(network, parallel, meshes, context.device, frozen).shard(repeated_blocks(network))
        autocast_passes(network, dtype)
        yield replace(model, network=network.eval())


@contextmanager
def broadcast_failure(context: DistributedContext) -> Iterator[None]:
    """If rank 0's work in the block fails, make the ranks that wait in `receive_command` fail too."""
    try:
        yield
    except Exception as error:
        if context.heartbeat.failure is None:
            kind = next((name for name, base in _ERRORS.items() if isinstance(error, base)), "other")
            context.broadcast({"failure": kind, "text": str(error)})
            context.agree_to_exit()
        raise


def receive_command(context: DistributedContext) -> Any:
    """Wait for rank 0's next command, which is None at the end. Raise the error if it has failed."""
    command = context.broadcast(None)
    if command and "failure" in command:
        context.agree_to_exit()
        raise _ERRORS[command["failure"]](command["text"])
    return command
