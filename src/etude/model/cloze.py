"""What cloze fine-tuning adds to a language model: its task, and any continuous prompts."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, Literal

import torch
from torch import Tensor, nn

from etude.data.cloze import ClozeTask
from etude.model.deferred import source_of

Encoder = Literal["none", "mlp", "lstm"]


class Prompts(nn.Module):
    """Learned vectors that stand in for word embeddings (Liu et al., 2021). They start deferred."""

    def __init__(self, count: int, width: int, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = encoder
        self.vectors = nn.Parameter(torch.empty(count, width, device="meta"))
        self.lstm = nn.LSTM(width, width, num_layers=2, bidirectional=True) if encoder == "lstm" else None
        self.mlp: nn.Module = nn.Identity()
        if encoder != "none":
            self.mlp = nn.Sequential(
                nn.Linear(2 * width if self.lstm else width, width), nn.ReLU(), nn.Linear(width, width)
            )

    def forward(self) -> Tensor:
        """[count, width]"""
        with torch.autocast(self.vectors.device.type, enabled=False):
            return self.mlp(self.lstm(self.vectors)[0] if self.lstm else self.vectors)

    @torch.no_grad()
    def folded(self) -> Tensor:
        """What the encoder gives. Once training is over, that is all there is to keep."""
        weights = {name: source_of(parameter)().cpu() for name, parameter in self.named_parameters()}
        return torch.func.functional_call(self, weights)


class ClozeHead(nn.Module):
    def __init__(
        self, task: ClozeTask, seq_len: int, length_penalty: float, width: int, encoder: Encoder
    ) -> None:
        super().__init__()
        self.task, self.seq_len, self.length_penalty = task, seq_len, length_penalty
        self.prompts = Prompts(task.pattern.prompts, width, encoder) if task.pattern.prompts else None
        self._sizes = {"seq_len": seq_len, "length_penalty": length_penalty, "width": width}

    @classmethod
    def described(cls, description: Mapping[str, Any]) -> "ClozeHead":
        with torch.random.fork_rng([]):
            return cls(**{**description, "task": ClozeTask(**description["task"])})

    def description(self, folded: bool = False) -> dict[str, Any]:
        encoder = "none" if folded or self.prompts is None else self.prompts.encoder
        return {"task": asdict(self.task), **self._sizes, "encoder": encoder}
