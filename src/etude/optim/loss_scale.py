"""Scaling the loss so that fp16 gradients neither vanish nor overflow."""

from dataclasses import dataclass

_INITIAL = 2.0**16
_GROWTH_INTERVAL = 1000
_OVERFLOWS_FORGIVEN = 1


@dataclass
class LossScale:
    value: float = 1.0
    dynamic: bool = False
    good_steps: int = 0
    overflows: int = 0  # since the scale last grew

    @classmethod
    def starting(cls, setting: float | str) -> "LossScale":
        return cls(_INITIAL, dynamic=True) if isinstance(setting, str) else cls(setting)

    def update(self, finite: bool) -> None:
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
