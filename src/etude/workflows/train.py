"""`train`: the leader opens the run, tells the other processes about it, and all enter the loop."""

import gc
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch.nn import Parameter

from etude.config.fields import settled
from etude.config.keys import build_config, settings_of
from etude.config.recipes import Recipe
from etude.data.row_files import Records
from etude.data.stamps import Stamps
from etude.engine.checkpoint import Checkpoint
from etude.engine.loop import Loop
from etude.engine.memory import HALVED, OutOfMemory, explaining_lack_of_memory
from etude.engine.metrics_file import MetricsFiles
from etude.engine.run_folder import RunFolder, Summary
from etude.engine.stopping import Signals
from etude.errors import ConfigError, InputError, ProcessError
from etude.markers import PICTURES
from etude.objectives.base import Objective
from etude.observer import Observer, Observers
from etude.parallel.cores import own_cores
from etude.parallel.device import compute_dtype, find_device, using
from etude.parallel.environment import THIS_PROCESS, launchers, under_torchrun
from etude.parallel.launch import local_world, torchrun_world
from etude.parallel.layouts import describe_layout, process_count
from etude.parallel.plan import check_plan
from etude.parallel.world import World
from etude.privacy import confidential
from etude.reporting.pictures import PictureFiles
from etude.reporting.tensorboard import TensorBoard
from etude.workflows.assemble import stored_materials
from etude.workflows.opening import Job, Request
from etude.workflows.specialise import is_confidential
from etude.workflows.together import WORKER, next_order, others_waiting


@dataclass(frozen=True)
class RunResult:
    """How a call to `train` ended. It can be passed wherever a MODEL is expected."""

    folder: Path
    status: str  # finished or paused
    step: int
    steps: int
    reason: (
        str | None
    )  # for a pause: stop_at, max_minutes, signal or interrupt; for an early finish: patience
    best_step: int | None
    metrics: dict[str, float]  # the `valid/` and `test/` figures of the run's model
    details: dict[str, Any]  # and what is no single number, such as `valid/confusion`
    device: str  # cpu, cuda or mps
    trained: bool  # False if the run was finished already
    kind: str | None  # of the model that was trained: causal, masked and so on
    objective: str | None
    chats: bool  # whether its prompts go through the chat template
    split: bool  # whether its weights were divided between processes
    before: dict[
        str, float
    ]  # the validation figures before training, if the point of the run is their change
    confidential: bool = False  # whether nothing of its data may be shown

    def __fspath__(self) -> str:
        return str(self.folder)


def train(recipe: Recipe, overwrite: bool, display: Observer, signals: Signals) -> RunResult:
    while True:
        try:
            return _attempt(recipe, overwrite, display, signals)
        except (ProcessError, OutOfMemory) as error:
            # Of another process's failure only the text arrives. torchrun restarts its processes itself.
            if HALVED not in str(error) or under_torchrun():
                raise
            display.warn(
                f"{str(error).partition('. ')[0].rstrip('.')}. Starting again from the last checkpoint"
            )
        overwrite = False
        gc.collect()


def _attempt(recipe: Recipe, overwrite: bool, display: Observer, signals: Signals) -> RunResult:
    config = recipe.config()
    with ExitStack() as stack:
        stack.enter_context(confidential(is_confidential(config)))
        if under_torchrun():
            world = stack.enter_context(torchrun_world(config.train.device))
            world.pulse.timeout = 60 * config.parallel.timeout_minutes
            started_by = {name for names in world.from_each(launchers()) for name in names}
            if not world.leads:
                return follow(next_order(world), world, signals)
            with others_waiting(world):
                folder, job = _open(recipe, overwrite, display, signals, stack, world.size, started_by)
        else:
            processes = process_count(
                config.parallel, find_device(config.train.device, 0, config.parallel.processes or 1)
            )
            find_device(config.train.device, 0, processes)
            folder, job = _open(recipe, overwrite, display, signals, stack, processes, launchers())
            size, offload = (processes, config.parallel.offload) if job else (1, False)
            world = stack.enter_context(local_world(size, config.train.device, WORKER, grouped=offload))
        world.from_leader({"verb": "train", "folder": str(folder.path), "job": job and _describe(job)})
        if job is None:
            return _result(folder, settled(folder.summary()), world)
        display.note(_introduction(job, folder, world))
        records = [MetricsFiles(folder.metrics_file, folder.details_file), TensorBoard(folder.tensorboard)]
        records += [PictureFiles(folder.path / PICTURES)] * job.objective.draws
        stack.callback(Observers(records).close)
        return _run(
            job,
            folder,
            world,
            [Stamps(job.materials.corpus.read_in_place(job.config.data)), *records, display],
            signals,
        )


def follow(order: Mapping[str, Any], world: World, signals: Signals) -> RunResult:
    """The part of every process but the leader."""
    folder = RunFolder(Path(order["folder"]))
    if order["job"] is None:
        return _result(folder, settled(folder.summary()), world)
    config, start = build_config(order["job"]["settings"]), order["job"]["start"]
    try:
        job = Job.starting_from(
            start and Checkpoint(Path(start)), stored_materials(config, order["job"]["places"], Observer())
        )
    except InputError as error:
        error.local = True
        raise
    return _run(job, folder, world, [], signals)


def _open(
    recipe: Recipe,
    overwrite: bool,
    display: Observer,
    signals: Signals,
    stack: ExitStack,
    processes: int,
    started_by: Iterable[str],
) -> tuple[RunFolder, Job | None]:
    if (asked := recipe.config().parallel.processes or processes) != processes:
        raise ConfigError(f"parallel.processes={asked}, but torchrun started {processes}. Leave the key out.")
    check_plan(recipe.config().train)
    request = Request(recipe, overwrite, Observers([display, signals]), [THIS_PROCESS, *sorted(started_by)])
    return request.folder, request.open(stack, processes)


def _describe(job: Job) -> dict[str, Any]:
    return {
        "settings": settings_of(job.config),
        "start": job.start and str(job.start.path),
        "places": job.materials.saved_places,
    }


def _run(
    job: Job, folder: RunFolder, world: World, observers: Sequence[Observer], signals: Signals
) -> RunResult:
    config, observer, start = job.config, Observers(observers), job.start
    world.pulse.timeout = 60 * config.parallel.timeout_minutes
    world.pulse.remedy = " The same command continues from the last checkpoint."
    world = world.arranged(config.parallel)
    sharing = 1 if under_torchrun() else world.size
    with (
        confidential(config.data.confidential),
        explaining_lack_of_memory(),
        own_cores(world, config.train.threads),
        using(world.device, config.train, sharing, frugal=world.meshes is not None),
    ):
        objective, restart = job.take_objective(), None
        while True:
            phase = objective.setup.phase
            if config.phases:
                observer.note(f"Phase {phase + 1} of {len(config.phases)}")
            rebuild = partial(job.materials.objective, phase)
            ending = Loop(objective, rebuild, start, folder, world, observer, signals, restart).run()
            if isinstance(ending, Summary):
                return _result(folder, ending, world, objective)
            start, restart = folder.checkpoints.at(ending.step), ending
            objective = job.materials.objective(ending.phase)
            gc.collect()  # the device may not hold two loops' networks


def _result(
    folder: RunFolder, summary: Summary, world: World, objective: Objective[Any, Any] | None = None
) -> RunResult:
    return RunResult(
        folder.path,
        summary.status,
        summary.step,
        summary.steps,
        summary.reason,
        summary.best_step,
        summary.metrics,
        summary.details,
        world.device.type,
        trained=objective is not None,
        kind=objective.networks()["model"].kind if objective else None,
        objective=objective.setup.config.objective.name if objective else None,
        chats=objective is not None and objective.chats,
        split=world.meshes is not None,
        confidential=objective is not None and objective.setup.config.data.confidential,
        before=folder.initial_figures() if objective and objective.compares and world.leads else {},
    )


def _introduction(job: Job, folder: RunFolder, world: World) -> str:
    config = job.objective.setup.config
    corpus, architecture = job.objective.setup.corpus, job.objective.setup.architecture
    own = [each for each in job.objective.saved_tensors().values() if isinstance(each, Parameter)]
    parameters = sum(parameter.numel() for parameter in own)
    dtype = str(compute_dtype(config.train.precision, world.device)).removeprefix("torch.")
    layout = describe_layout(config.parallel, world.size)
    experts = f"{architecture.experts} experts, " if architecture.experts else ""
    trained = sum(parameter.numel() for parameter in own if parameter.requires_grad)
    each = "rows of up to" if isinstance(corpus, Records) else "x"
    share = f", of which {trained:,} train" if trained < parameters else ""
    audio, unit = architecture.audio, "frames" if architecture.audio else "tokens"
    reads = f"{audio.width} {audio.kind} features" if audio else f"vocabulary {corpus.tokenizer.vocab_size:,}"
    return (
        f"Run    {folder}\n"
        f"Data   {corpus.headline()}, {reads}\n"
        f"Model  {architecture.family}, {architecture.layers} layers of width {architecture.hidden}, "
        f"{experts}{parameters:,} parameters{share}\n"
        f"Steps  of {config.train.batch_size} {each} {config.data.seq_len} {unit} with {config.optim.name}, "
        f"on {world.size} x {world.device.type} in {dtype}" + (f" ({layout})" if layout else "")
    )
