"""Everything that changes as a run goes on, and so everything a checkpoint holds."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch

from etude.config.fields import settled
from etude.config.schema import Config
from etude.engine.carry import Carry
from etude.engine.checkpoint import Checkpoint
from etude.engine.saving import Contents
from etude.evaluation.findings import Findings
from etude.objectives.base import Objective
from etude.optim.loss_scale import LossScale
from etude.optim.optimizer import Optimizer
from etude.parallel.device import compute_dtype
from etude.parallel.world import World
from etude.shards import pieces
from etude.summary import Spread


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

    def entering(self, phase: int) -> "Progress":
        """Losses in one phase say nothing of those in another, so the best starts again too."""
        if phase == self.phase:
            return self
        return replace(self.without_best().rewound(), phase=phase, phase_start=self.step)

    def rewound(self) -> "Progress":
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

    def take_as_best(self, findings: Findings) -> None:
        self.best_step, self.validations_since_best = self.step, 0
        self.best_metrics, self.best_details = dict(findings.figures), dict(findings.details)
        self.best_spreads = dict(findings.spreads)


class TrainState:
    def __init__(self, objective: Objective[Any, Any], config: Config, world: World) -> None:
        """`objective` is already on its device."""
        self.objective, self._world = objective, world
        self.optimizer = Optimizer(objective, config.optim)
        self.carry = Carry(objective.initial_carry(), settled(config.train.batch_size), world)
        self.progress = Progress()
        self.dtype = compute_dtype(config.train.precision, world.device)
        self.loss_scale = LossScale.starting(config.train.loss_scale if self.dtype == torch.float16 else 1.0)

    def contents(self, writes: bool, **notes: Any) -> Contents:
        """Every process must call this. For one that `writes`, they hold still until the next update."""
        live = (
            {"weights": self.objective.saved_tensors(), "optimizer": self.optimizer.state()} if writes else {}
        )
        buffers = set(self.objective.buffers())  # which any pass may change
        tensors = {
            part: {name: tensor.detach().to("cpu", copy=tensor in buffers) for name, tensor in named.items()}
            for part, named in live.items()
        }
        return Contents(
            values={"progress": asdict(self.progress), "loss_scale": asdict(self.loss_scale), **notes},
            tensors=tensors | {"carried": self.carry.gather()},
            files=self.objective.checkpoint_files() if self._world.leads else {},
            live=any(weight.is_cpu for weight in pieces(self.optimizer.parameters)),
        )

    def restore(self, checkpoint: Checkpoint) -> None:
        self.restore_weights(checkpoint)
        checkpoint.load_into("optimizer", self.optimizer.state())
        self.carry.restore(checkpoint.rows_like("carried", self.objective.initial_carry()))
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
        finite = torch.stack([weight.isfinite().all() for weight in pieces(self.optimizer.parameters)]).all()
        return not self._world.sum_numbers([not finite])[0]
