"""What changes with the step: the learning rate, and the loss scale of fp16 training."""

import math
from dataclasses import dataclass

from etude.config.schema import OptimConfig

_INITIAL_LOSS_SCALE = 2.0**16
_GROWTH_INTERVAL = 1000
_OVERFLOWS_FORGIVEN = 1


@dataclass(frozen=True)
class Schedule:
    """The learning rate's warm-up and decay over one phase of a run."""

    config: OptimConfig
    steps: int  # the last step
    branched_at: int = 0  # a branch cannot begin its decay in its parent's past
    start: int = 0  # the step after which the phase began

    @property
    def warmup_end(self) -> int:
        """The last step of the warm-up."""
        if self.config.schedule == "switch_linear":  # its parent has warmed up
            return self.branched_at
        return self.start + to_steps(self.config.warmup, self.steps - self.start)

    @property
    def last_stable_step(self) -> int | None:
        """The step from which a longer run would have gone on, if the schedule has one."""
        if self.config.schedule != "wsd":
            return None
        return max(
            self.steps - to_steps(self.config.decay, self.steps - self.start),
            self.warmup_end,
            self.branched_at,
        )

    def factor(self, step: int) -> float:
        """Return the multiple of the peak learning rate for `step`, from 1. No step is wasted at zero."""
        if step <= self.warmup_end:
            return (step - self.start) / (self.warmup_end - self.start)
        peak_end = self.last_stable_step or self.warmup_end
        if step <= peak_end or self.config.schedule == "constant":
            return 1.0
        left = 1 - (step - 1 - peak_end) / (self.steps - peak_end)
        if self.config.schedule == "cosine":
            left = (1 - math.cos(math.pi * left)) / 2
        elif self.config.schedule == "polynomial":
            left **= self.config.power
        return self.config.final_lr_ratio + (1 - self.config.final_lr_ratio) * left


@dataclass
class LossScale:
    """The factor on the loss that keeps fp16 gradients from vanishing or overflowing."""

    value: float = 1.0
    dynamic: bool = False
    good_steps: int = 0
    overflows: int = 0  # since the scale last grew

    @classmethod
    def starting(cls, setting: float | str) -> "LossScale":
        """Return the first scale for `train.loss_scale`: a fixed number, or a dynamic scale for a word."""
        return cls(_INITIAL_LOSS_SCALE, dynamic=True) if isinstance(setting, str) else cls(setting)

    def update(self, finite: bool) -> None:
        """Double a dynamic scale after many finite steps, and halve it after repeated overflows."""
        if not self.dynamic:
            return
        if finite:
            self.good_steps += 1
            if self.good_steps == _GROWTH_INTERVAL:
                self.value, self.good_steps, self.overflows = self.value * 2, 0, 0
        else:
            self.good_steps = 0
            self.overflows += 1
            if self.overflows > _OVERFLOWS_FORGIVEN:
                self.value = max(1.0, self.value / 2)


def to_steps(amount: float, steps: int) -> int:
    """Return the steps that a setting stands for: itself, or that fraction of `steps` if it is below 1."""
    return round(amount * steps if amount < 1 else amount)
