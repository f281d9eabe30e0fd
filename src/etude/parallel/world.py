"""The processes of a run. Alone, a process gets the same calls and they cost nothing."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class World:
    """Everything here is exchanged in host memory, so that none of it waits for the device."""

    device: torch.device
    rank: int = 0
    size: int = 1
    host_group: Any = None
    patient_group: Any = None  # for waits with no time limit, such as for tokenizing or saving

    @property
    def leads(self) -> bool:
        """The first process owns the run folder and the terminal."""
        return self.rank == 0

    def rows(self, batch_size: int) -> range:
        """This process's rows of the global batch."""
        return range(-(-self.rank * batch_size // self.size), -(-(self.rank + 1) * batch_size // self.size))

    def sum(self, values: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(values, group=self.host_group)
        return values

    def sum_numbers(self, values: Sequence[float]) -> list[float]:
        return self.sum(torch.tensor(values, dtype=torch.float64)).tolist()

    def wait(self) -> None:
        if self.size > 1:
            dist.all_reduce(torch.zeros(1), group=self.patient_group)

    def from_leader(self, value: Any) -> Any:
        """The leader's value, sent as JSON, however long the leader takes to get here."""
        if self.size == 1:
            return value
        payload = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
        size = torch.tensor([len(payload)])
        dist.broadcast(size, 0, group=self.patient_group)
        payload = payload if self.leads else torch.empty(int(size), dtype=torch.uint8)
        dist.broadcast(payload, 0, group=self.patient_group)
        return json.loads(payload.numpy().tobytes())
