"""`plan`: open the run as `train` would, write nothing, and work out what it would cost."""

import errno
import os
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from etude.assembly.build import RunInputs
from etude.assembly.load_model import find_model
from etude.assembly.open_run import RunRequest, StartingPoint
from etude.assembly.resolve import is_confidential
from etude.config.recipes import Recipe, check_code_reachable
from etude.config.schema import BACKEND_FAMILY, Config
from etude.config.settings import with_settings
from etude.distributed.layouts import describe_layout
from etude.distributed.parallelize import check_device_support
from etude.errors import ConfigError, InputError
from etude.objectives.base import Objective
from etude.objectives.setup import FrozenModel
from etude.planning.dry_run import Rehearsal
from etude.planning.fake_tensors import Hollow
from etude.planning.machine import Described, Machine, is_here, resident_bytes
from etude.planning.memory import Estimates, disk_of, nearest_existing, suggest
from etude.planning.phase import Arrangement, Stage
from etude.planning.result import Phase, Plan
from etude.planning.speed import time_of
from etude.reporting.trackers import check_trackers
from etude.runs.run_folder import RunFolder
from etude.training.weights import count_parameters
from etude.utils.logging import confidential, logger, silenced
from etude.workflows.train import describe_data, describe_model

__all__ = ["Plan", "plan"]

_IMPORTS_BYTES = resident_bytes()  # later the heap also holds what earlier plans and runs have freed


@dataclass(frozen=True)
class _Weightless(RunInputs):
    """The weights of `model.pretrained` are neither fetched nor read."""

    hollow: Hollow = field(default_factory=Hollow)

    def objective(self, phase: int = 0, starting: bool = False) -> Objective[Any, Any]:
        name, adapted = self.config.model.pretrained, self.config.model.family == BACKEND_FAMILY
        if not starting or not name or (Path(name).exists() and not adapted):  # its headers are checked
            with self.hollow if adapted else nullcontext():  # `transformers` would draw whole weights
                return super().objective(phase, starting)
        with silenced():
            self.saved_configs.setdefault(name, find_model(name).config())
        return self.objective(phase)

    def _open_frozen(self, key: str, headless: bool) -> FrozenModel:
        """A teacher whose logits are stored has to run, and so takes a device that is here."""
        config = self.config
        config = config if is_here(config.train.device) else with_settings(config, {"train.device": "auto"})
        return RunInputs._open_frozen(replace(self, config=config), key, headless)


def plan(recipe: Recipe, machine: Mapping[str, Any], overwrite: bool) -> Plan:
    described = Described.of(machine)
    if described.device:
        recipe = recipe.with_overrides({"train.device": described.device})
    with confidential(is_confidential(recipe.config())), torch.inference_mode(False), torch.enable_grad():
        return _plan(recipe, Machine.of(described, recipe.config()), overwrite)


def _plan(recipe: Recipe, machine: Machine, overwrite: bool) -> Plan:
    before = resident_bytes()
    _check_command(recipe.config(), machine)
    request = RunRequest(recipe, overwrite)
    folder, finished = request.folder, request.resumes and request.folder.finished
    if not finished:
        _check_writable(folder)
    materials = _Weightless(**vars(request.prepare()))
    outset = request.find_start(materials, machine.processes)
    stages = _stages(outset, materials, folder, finished)
    resident = _IMPORTS_BYTES + max(0, resident_bytes() - before)

    config, objective, first = materials.config, stages[0].objective, stages[0]
    counts, asked = count_parameters(objective), Arrangement.of(config, machine.processes)
    example = None if config.data.confidential else first.illustration()
    tokens = [stage.tokens for stage in stages]
    if (rows := min(stage.batch_size for stage in stages)) < asked.replicas:
        idle = f"{asked.replicas - rows:,} of the {asked.replicas:,} data-parallel processes"
        logger.warning(f"train.batch_size={rows} leaves {idle} without a row")

    rehearsals = [Rehearsal(stage, machine, materials.hollow) for stage in stages]
    estimates = Estimates(rehearsals, machine, resident)
    # With auto, the run would go down until it fits.
    taken = estimates.with_micro_batch(asked) if asked.micro_batch_size == "auto" else asked
    memory, fits = estimates.memory(taken), estimates.fits(taken)
    suggestion = None if fits else suggest(estimates, asked, partial(_is_accepted, materials))
    time = time_of(rehearsals, taken, machine, memory.total)
    summary = folder.summary() if finished else None
    return Plan(
        folder=folder.path,
        status="finished" if finished else "begun" if outset.job.start else "new",
        branches_from=outset.parent.checkpoint.path if outset.parent else None,
        data=describe_data(objective),
        model=describe_model(objective),
        parameters=counts["total"],
        trained_parameters=counts["trained"],
        frozen_parameters=sum(each.numel() for each in objective.parameters()) - counts["total"],
        step=summary.step if summary else outset.progress.step,
        steps=summary.steps if summary else stages[-1].length.steps,
        tokens=summary.tokens if summary else outset.progress.tokens + sum(each.number for each in tokens),
        tokens_left=sum(each.number for each in tokens),
        tokens_are_exact=all(each.exact for each in tokens),
        unit="frames" if objective.setup.architecture.audio else "tokens",
        phases=[_phase(stage, taken, machine) for stage in stages],
        optimizer=config.optim.name,
        layout=describe_layout(config.parallel, machine.processes),
        machine=machine,
        memory=memory,
        fits=fits,
        suggestion=suggestion,
        disk=disk_of(rehearsals, folder, time.seconds),
        time=time,
        example=example,
        confidential=config.data.confidential,
        rehearsal_failure=next(filter(None, (own.failure for own in rehearsals)), None),
    )


def _check_command(config: Config, machine: Machine) -> None:
    """What `train` checks before it looks for its run, but for the devices' being here."""
    if machine.processes > 1:
        check_code_reachable(config)
    if machine.is_here:
        check_device_support(config.train)
    check_trackers(config.log)


def _check_writable(folder: RunFolder) -> None:
    there = nearest_existing(folder.path)
    fault = errno.EACCES if there.is_dir() else errno.EEXIST if there == folder.path else errno.ENOTDIR
    if not (there.is_dir() and os.access(there, os.W_OK)):
        raise InputError(f"out: cannot write to {folder}: {os.strerror(fault)}.")


def _stages(outset: StartingPoint, materials: RunInputs, folder: RunFolder, finished: bool) -> list[Stage]:
    """Those with steps left, or else the last."""
    objective, progress, stages = outset.job.objective, outset.progress, list[Stage]()
    for phase in range(progress.phase, max(progress.phase + 1, len(materials.config.phases or ()))):
        objective = objective if objective.setup.phase == phase else materials.objective(phase)
        stages.append(Stage(objective, progress, folder.memory_file, is_over=finished))
        progress = stages[-1].ending
    return [stage for stage in stages if stage.steps_left] or stages[-1:]


def _phase(stage: Stage, arrangement: Arrangement, machine: Machine) -> Phase:
    return Phase(
        number=stage.progress.phase + 1 if stage.config.phases else None,
        last_step=stage.length.steps,
        batch_size=stage.batch_size,
        seq_len=stage.objective.setup.seq_len,
        micro_batch_size=stage.micro_batch_size(arrangement, machine),
        measures_micro_batch=stage.config.train.micro_batch_size == "auto",
    )


def _is_accepted(materials: RunInputs, tensor: int, expert: int) -> bool:
    config = with_settings(materials.config, {"parallel.tensor": tensor, "parallel.expert": expert})
    try:
        if tensor * expert > 1:
            replace(materials, config=config).objective()
    except ConfigError:
        return False
    return True
