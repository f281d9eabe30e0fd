"""What a network carries beside its backbone and head: a base model's inheritance, and a cloze task."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn

from etude.model.lazy_weights import get_source

DTypeName = Literal["float32", "bfloat16", "float16"]
PromptEncoder = Literal["none", "mlp", "lstm"]


@dataclass(frozen=True)
class Companion:
    """A tensor of the base model that no pass uses, such as one of a layer for speculative decoding."""

    file: str  # within the model's folder
    name: str
    shape: tuple[int, ...]
    dtype: DTypeName


@dataclass(frozen=True)
class Inherited:
    """The part of an inheritance that is stored as JSON, in a run's record and in its checkpoints."""

    dtype: DTypeName = "float32"  # of most of the weights
    kept_in_fp32: tuple[str, ...] = ()  # how the names of the others end
    files: Mapping[str, Mapping[str, Any] | list[Any]] = field(default_factory=dict)  # JSON files, by name
    companions: tuple[Companion, ...] = ()


class Inheritance(nn.Module):
    """What a base model hands down to those made from it: its config, dtype, files and unused tensors."""

    def __init__(
        self,
        config: Mapping[str, Any],
        inherited: Inherited,
        read: Callable[[Companion], Tensor] | None = None,
    ) -> None:
        """`read` gives the values of the companions. Without it they are left for a checkpoint to fill."""
        super().__init__()
        self.config, self.inherited = config, inherited
        for index, each in enumerate(inherited.companions):
            dtype = getattr(torch, each.dtype)
            values = read(each).to(dtype, copy=True) if read else torch.empty(each.shape, dtype=dtype)
            self.register_buffer(f"companion_{index}", values)  # so that checkpoints hold it

    def tensors(self) -> dict[str, dict[str, Tensor]]:
        """Return the companions' values, by file and by name."""
        files: dict[str, dict[str, Tensor]] = {}
        for each, values in zip(self.inherited.companions, self.buffers(), strict=True):
            files.setdefault(each.file, {})[each.name] = values
        return files


class Prompts(nn.Module):
    """Learned vectors that stand in for word embeddings (P-tuning; Liu et al., 2021). They start deferred."""

    def __init__(self, count: int, dim: int, encoder: PromptEncoder) -> None:
        super().__init__()
        self.encoder = encoder
        self.vectors = nn.Parameter(torch.empty(count, dim, device="meta"))
        self.lstm = nn.LSTM(dim, dim, num_layers=2, bidirectional=True) if encoder == "lstm" else None
        self.mlp: nn.Module = nn.Identity()
        if encoder != "none":
            inputs = 2 * dim if self.lstm else dim
            self.mlp = nn.Sequential(nn.Linear(inputs, dim), nn.ReLU(), nn.Linear(dim, dim))

    def forward(self) -> Tensor:
        """Return the encoded vectors, [count, dim]."""
        with torch.autocast(self.vectors.device.type, enabled=False):
            return self.mlp(self.lstm(self.vectors)[0] if self.lstm else self.vectors)

    @torch.no_grad()
    def final_vectors(self) -> Tensor:
        """Return the encoded vectors on the CPU, even if deferred. An export keeps only these."""
        weights = {name: get_source(parameter)().cpu() for name, parameter in self.named_parameters()}
        return torch.func.functional_call(self, weights)


class ClozeHead(nn.Module):
    """What cloze fine-tuning adds to a language model: its task, and any continuous prompts."""

    def __init__(
        self, task: Any, seq_len: int, length_penalty: float, width: int, encoder: PromptEncoder
    ) -> None:
        """`task` is the data layer's `ClozeTask`, and `width` is the size of a token's embedding."""
        super().__init__()
        self.task, self.seq_len, self.length_penalty = task, seq_len, length_penalty
        self.prompts = Prompts(task.pattern.prompts, width, encoder) if task.pattern.prompts else None
        self._sizes = {"seq_len": seq_len, "length_penalty": length_penalty, "width": width}

    def description(self, exported: bool = False) -> dict[str, Any]:
        """Return its arguments as JSON. An `exported` one holds the final vectors, and so has no encoder."""
        encoder = "none" if exported or self.prompts is None else self.prompts.encoder
        return {"task": asdict(self.task), **self._sizes, "encoder": encoder}
