"""`train`: the leader opens the run, tells the other processes about it, and all enter the loop."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etude.config.fields import settled
from etude.config.keys import build_config, settings_of
from etude.config.recipes import Recipe
from etude.engine.checkpoint import Checkpoint
from etude.engine.loop import Loop
from etude.engine.metrics_file import MetricsFile
from etude.engine.run_folder import RunFolder, Summary
from etude.engine.stopping import Signals
from etude.errors import ConfigError, EtudeError, InputError, PausedEarly
from etude.observer import Observer, Observers
from etude.parallel.device import compute_dtype, find_device, using
from etude.parallel.environment import under_torchrun
from etude.parallel.launch import local_world, torchrun_world
from etude.parallel.plan import check_plan
from etude.parallel.world import World
from etude.reporting.tensorboard import TensorBoard
from etude.workflows.assemble import stored_materials
from etude.workflows.opening import Job, Request


@dataclass(frozen=True)
class RunResult:
    """How a call to `train` ended. It can be passed wherever a MODEL is expected."""

    folder: Path
    status: str  # finished or paused
    step: int
    steps: int
    reason: str | None  # for a pause: stop_at, max_minutes, signal or interrupt
    metrics: dict[str, float]  # the `valid/` and `test/` figures of the run's model
    device: str  # cpu, cuda or mps
    trained: bool  # False if the run was finished already

    def __fspath__(self) -> str:
        return str(self.folder)


def train(recipe: Recipe, overwrite: bool, display: Observer, signals: Signals) -> RunResult:
    config = recipe.config()
    with ExitStack() as stack:
        if under_torchrun():
            world = stack.enter_context(torchrun_world(config.train.device))
            if not world.leads:
                return follow(world, signals)
            folder, job = _telling_others_of_failure(
                world, lambda: _open(recipe, overwrite, display, signals, stack, world.size)
            )
        else:
            processes = config.parallel.processes or 1
            find_device(config.train.device, 0, processes)
            folder, job = _open(recipe, overwrite, display, signals, stack, processes)
            size = processes if job else 1
            world = stack.enter_context(local_world(size, config.train.device, "etude.workflows.worker"))
        world.from_leader({"folder": str(folder.path), "job": job and _describe(job)})
        if job is None:
            return _result(folder, settled(folder.summary()), world, trained=False)
        display.note(_introduction(job, folder, world))
        records = [MetricsFile(folder.metrics_file), TensorBoard(folder.tensorboard)]
        stack.callback(Observers(records).close)
        return _run(job, folder, world, [*records, display], signals)


def follow(world: World, signals: Signals) -> RunResult:
    """The part of every process but the leader."""
    message = world.from_leader(None)
    if "failure" in message:
        raise {"paused": PausedEarly, "input": InputError}.get(message["failure"], EtudeError)(
            message["text"]
        )
    folder = RunFolder(Path(message["folder"]))
    if message["job"] is None:
        return _result(folder, settled(folder.summary()), world, trained=False)
    config, start = build_config(message["job"]["settings"]), message["job"]["start"]
    try:
        job = Job.starting_from(start and Checkpoint(Path(start)), stored_materials(config, Observer()))
    except InputError as error:
        own = InputError(f"In process {world.rank}: {error}")
        own.local = True
        raise own from None
    return _run(job, folder, world, [], signals)


def _open(
    recipe: Recipe, overwrite: bool, display: Observer, signals: Signals, stack: ExitStack, processes: int
) -> tuple[RunFolder, Job | None]:
    if (asked := recipe.config().parallel.processes or processes) != processes:
        raise ConfigError(f"parallel.processes={asked}, but torchrun started {processes}. Leave the key out.")
    check_plan(recipe.config().train)
    request = Request(recipe, overwrite, Observers([display, signals]))
    return request.folder, request.open(stack)


def _telling_others_of_failure(
    world: World, work: Callable[[], tuple[RunFolder, Job | None]]
) -> tuple[RunFolder, Job | None]:
    try:
        return work()
    except Exception as error:
        kind = (
            "paused"
            if isinstance(error, PausedEarly)
            else "input"
            if isinstance(error, InputError)
            else "other"
        )
        world.from_leader({"failure": kind, "text": str(error)})
        raise


def _describe(job: Job) -> dict[str, Any]:
    return {"settings": settings_of(job.config), "start": job.start and str(job.start.path)}


def _run(
    job: Job, folder: RunFolder, world: World, observers: Sequence[Observer], signals: Signals
) -> RunResult:
    world.wait()  # a machine with its own cache may still be tokenizing
    with using(world.device, job.config.train, sharing=1 if under_torchrun() else world.size):
        observer, objective, start = Observers(observers), job.objective, job.start
        while True:
            setup = objective.setup
            if setup.config.phases:
                observer.note(f"Phase {setup.phase + 1} of {len(setup.config.phases)}")
            loop = Loop(objective, setup.config, start, folder, world, observer, signals)
            if summary := loop.run():
                break
            start = folder.checkpoints.at(loop.progress.step)
            del loop
            objective.cpu()  # the device may not hold two phases' networks
            objective = job.materials.objective(setup.phase + 1)
    return _result(folder, summary, world, trained=True)


def _result(folder: RunFolder, summary: Summary, world: World, trained: bool) -> RunResult:
    return RunResult(
        folder.path,
        summary.status,
        summary.step,
        summary.steps,
        summary.reason,
        summary.metrics,
        world.device.type,
        trained,
    )


def _introduction(job: Job, folder: RunFolder, world: World) -> str:
    config = job.objective.setup.config
    corpus, architecture = job.objective.setup.corpus, job.objective.setup.architecture
    parameters = sum(parameter.numel() for parameter in job.objective.parameters())
    dtype = str(compute_dtype(config.train.precision, world.device)).removeprefix("torch.")
    held_out = sum(len(view) for view in corpus.valid.values())
    return (
        f"Run    {folder}\n"
        f"Data   {corpus.train_tokens:,} tokens to train on, {held_out:,} for validation, "
        f"vocabulary {corpus.tokenizer.vocab_size:,}\n"
        f"Model  {architecture.family}, {architecture.layers} layers of width {architecture.hidden}, "
        f"{parameters:,} parameters\n"
        f"Steps  of {config.train.batch_size} x {config.data.seq_len} tokens with {config.optim.name}, "
        f"on {world.size} x {world.device.type} in {dtype}"
    )
