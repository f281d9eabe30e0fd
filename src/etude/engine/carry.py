"""State that each row of the global batch hands from one step to the next. Usually there is none."""

import torch
from torch import Tensor

from etude.objectives.base import Tensors
from etude.parallel.world import World


class Carry:
    """Holds this process's rows. They are saved by row, so any layout can take them up."""

    def __init__(self, initial: Tensors, batch_size: int, world: World) -> None:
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
            whole[name] = self._world.sum(self._world.counted_once(whole[name]))
        return whole

    def restore(self, whole: Tensors) -> None:
        for name, value in self._held.items():
            if len(whole[name]) == self._batch_size:  # a branch with another batch size has other rows
                value.copy_(whole[name][self._rows.start : self._rows.stop])

    def _local(self, rows: range) -> slice:
        return slice(rows.start - self._rows.start, rows.stop - self._rows.start)
