"""Everything that changes as a run goes on, and so everything a checkpoint holds.

State that each row of the global batch hands from one step to the next. Usually there is none.

The step at which a run, or a phase of one, ends.
"""

import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor

from etude.config.schema import EvalConfig, ResolvedConfig, ResolvedTrainConfig
from etude.data.sampler import Splits
from etude.distributed.context import DistributedContext
from etude.distributed.device import compute_dtype
from etude.evaluation.options import Findings
from etude.objectives.base import Objective, Tensors
from etude.optim.optimizer import Optimizer
from etude.optim.schedule import LossScale
from etude.runs.checkpoint import Checkpoint
from etude.runs.checkpoint_writer import CheckpointContents
from etude.utils.dtensor import local_shards
from etude.utils.summary import Spread


class Carry:
    """Holds this process's rows. They are saved by row, so any layout can take them up."""

    def __init__(self, initial: Tensors, batch_size: int, world: DistributedContext) -> None:
        self._world, self._batch_size = world, batch_size
        self._rows = world.rows(batch_size)
        self._initial = {name: value.to(world.device) for name, value in initial.items()}
        self._held = {
            name: value.expand(len(self._rows), *value.shape).clone() for name, value in self._initial.items()
        }
        self._proposed: list[tuple[range, Tensors]] = []

    def read(self, rows: range) -> Tensors:
        """No rows stands for the one row of a filler batch."""
        if not rows:
            return {name: value[None] for name, value in self._initial.items()}
        return {name: value[self._local(rows)] for name, value in self._held.items()}

    def propose(self, rows: range, values: Tensors) -> None:
        if rows:
            self._proposed.append((rows, {name: value.detach().clone() for name, value in values.items()}))

    def end_step(self, good: bool) -> None:
        for rows, values in self._proposed if good else ():
            for name, value in values.items():
                self._held[name][self._local(rows)] = value
        self._proposed.clear()

    def gather(self) -> dict[str, Tensor]:
        """[batch_size, ...] tensors. Every process must call this."""
        whole = {}
        for name, value in self._held.items():
            whole[name] = torch.zeros(self._batch_size, *value.shape[1:], dtype=value.dtype)
            whole[name][self._rows.start : self._rows.stop] = value
            whole[name] = self._world.sum(self._world.count_once(whole[name]))
        return whole

    def restore(self, whole: Tensors) -> None:
        for name, value in self._held.items():
            if len(whole[name]) == self._batch_size:  # a branch with another batch size has other rows
                value.copy_(whole[name][self._rows.start : self._rows.stop])

    def _local(self, rows: range) -> slice:
        return slice(rows.start - self._rows.start, rows.stop - self._rows.start)


@dataclass
class Progress:
    step: int = 0
    phase: int = 0
    phase_start: int = 0  # the step after which the phase began
    cursor: int = 0  # the position of the next example
    epochs_begun: int = 0
    tokens: int = 0
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    branched_at: int = 0
    best_step: int | None = None
    best_metrics: dict[str, int | float] = field(default_factory=dict)
    best_details: dict[str, Any] = field(default_factory=dict)
    best_spreads: dict[str, Spread] = field(default_factory=dict)
    validations_since_best: int = 0
    cut_short: bool = False  # by a callback
    callbacks: dict[str, dict[str, Any]] = field(default_factory=dict)  # the state of each
    usual_loss: float | None = None  # these four are for rolling back
    high_in_a_row: int = 0
    rollbacks: int = 0
    skips: list[list[int]] = field(default_factory=list)
    # Each training metric's sum over the good steps since the last logged line, and their number.
    unlogged: dict[str, tuple[float, int]] = field(default_factory=dict)
    # Set as a run is first scored. One that began without weights goes on so, to keep its scores comparable.
    weighs_sources: bool = False
    start_test_metrics: dict[str, int | float] = field(default_factory=dict)  # of the model before training
    phase_start_metrics: dict[str, int | float] = field(default_factory=dict)  # of the last of several phases

    @property
    def updates(self) -> int:
        return self.step - self.skipped_steps

    def enter_phase(self, phase: int) -> "Progress":
        """Losses in one phase say nothing of those in another, so the best starts again too."""
        if phase == self.phase:
            return self
        return replace(self.without_best().with_data_rewound(), phase=phase, phase_start=self.step)

    def with_data_rewound(self) -> "Progress":
        """At the start of other data."""
        return replace(self, cursor=0, epochs_begun=0, usual_loss=None, high_in_a_row=0, skips=[])

    def without_best(self) -> "Progress":
        """And so with no reason to end early, and with no training metrics left over to log."""
        return replace(
            self,
            best_step=None,
            best_metrics={},
            best_details={},
            best_spreads={},
            validations_since_best=0,
            cut_short=False,
            unlogged={},
            phase_start_metrics={},
        )

    def record_best(self, findings: Findings) -> None:
        self.best_step, self.validations_since_best = self.step, 0
        self.best_metrics, self.best_details = dict(findings.figures), dict(findings.details)
        self.best_spreads = dict(findings.spreads)


class TrainState:
    def __init__(
        self, objective: Objective[Any, Any], config: ResolvedConfig, world: DistributedContext
    ) -> None:
        """`objective` is already on its device."""
        self.objective, self._world = objective, world
        self.optimizer = Optimizer(objective, config.optim)
        self.carry = Carry(objective.initial_carry(), config.train.batch_size, world)
        self.progress = Progress()
        self.dtype = compute_dtype(config.train.precision, world.device)
        self.loss_scale = LossScale.starting(config.train.loss_scale if self.dtype == torch.float16 else 1.0)

    def contents(self, writes: bool, **notes: Any) -> CheckpointContents:
        """Every process must call this. For one that `writes`, they hold still until the next update."""
        live = (
            {"weights": self.objective.saved_tensors(), "optimizer": self.optimizer.state()} if writes else {}
        )
        buffers = set(self.objective.buffers())  # which any pass may change
        tensors = {
            part: {name: tensor.detach().to("cpu", copy=tensor in buffers) for name, tensor in named.items()}
            for part, named in live.items()
        }
        return CheckpointContents(
            values={"progress": asdict(self.progress), "loss_scale": asdict(self.loss_scale), **notes},
            tensors=tensors | {"carried": self.carry.gather()},
            files=self.objective.checkpoint_files() if self._world.is_rank_zero else {},
            live=any(weight.is_cpu for weight in local_shards(self.optimizer.parameters)),
        )

    def restore(self, checkpoint: Checkpoint) -> None:
        self.restore_weights(checkpoint)
        checkpoint.load_into("optimizer", self.optimizer.state())
        self.carry.restore(checkpoint.read_rows("carried", self.objective.initial_carry()))
        self.progress, scale = (
            checkpoint.value("progress", Progress),
            checkpoint.value("loss_scale", LossScale),
        )
        if self.loss_scale.dynamic and scale.dynamic:
            self.loss_scale = scale

    def restore_weights(self, checkpoint: Checkpoint) -> None:
        checkpoint.load_into("weights", self.objective.saved_tensors())

    @torch.no_grad()
    def weights_are_finite(self) -> bool:
        """Every process must call this."""
        finite = torch.stack(
            [weight.isfinite().all() for weight in local_shards(self.optimizer.parameters)]
        ).all()
        return not self._world.all_reduce_numbers([not finite])[0]


_VALIDATIONS, _MOST_STEPS_BETWEEN_VALIDATIONS = 5, 1000  # by default


@dataclass(frozen=True)
class RunLength:
    steps: int
    batch_size: int
    last_position: int | None = None  # where a run of whole epochs ends, in a short batch if need be

    @classmethod
    def of(cls, config: ResolvedTrainConfig, splits: Splits[Any], progress: Progress) -> "RunLength":
        """The same from any step of a phase. A branch counts its parent's part of the data too."""
        batch_size = config.batch_size
        if config.steps is not None:
            return cls(progress.phase_start + config.steps, batch_size)
        if config.epochs is not None:
            examples = max(1, round(config.epochs * splits.train.epoch_size))
        else:
            assert config.tokens is not None
            examples = math.ceil(config.tokens / splits.tokens_per_example)
        steps = progress.step + math.ceil((examples - progress.cursor) / batch_size)
        return cls(steps, batch_size, None if config.epochs is None else examples)

    def validation_interval(self, config: EvalConfig, progress: Progress) -> int | Literal["epoch"]:
        if config.every is not None:
            return config.every
        steps = self.steps - progress.phase_start
        return min(math.ceil(steps / _VALIDATIONS), _MOST_STEPS_BETWEEN_VALIDATIONS)

    def batch_positions(self, cursor: int) -> range:
        """Of the batch that begins there."""
        stop = cursor + self.batch_size
        return range(cursor, stop if self.last_position is None else min(stop, self.last_position))
