"""The transformer with a head: the unit that is saved, exported and loaded.

What a model has beside the weights that train, and hands down to each model that is made from it.

What cloze fine-tuning adds to a language model: its task, and any continuous prompts.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from etude.data.labelled.cloze import ClozeTask
from etude.model.config import TransformerConfig
from etude.model.inputs import ModelInput
from etude.model.layers import ACTIVATIONS, Embedding, Linear, OutputLayer, make_norm
from etude.model.layout import Layout
from etude.model.lazy_weights import get_source
from etude.model.lora import LoRA
from etude.model.transformer import Trace, Transformer
from etude.model.xl_memory import XLMemory
from etude.ops.cross_entropy import SoftTargets, TokenLoss, cross_entropy


@dataclass(frozen=True)
class Companion:
    """A tensor that no pass uses, such as one of a layer for speculative decoding."""

    file: str  # within the model's folder
    name: str
    shape: tuple[int, ...]
    dtype: Literal["float32", "bfloat16", "float16"]


@dataclass(frozen=True)
class Inherited:
    """The part of an inheritance that is stored as JSON, in a run's record and in its checkpoints."""

    dtype: Literal["float32", "bfloat16", "float16"] = "float32"  # of most of the weights
    kept_in_fp32: tuple[str, ...] = ()  # how the names of the others end
    files: Mapping[str, Mapping[str, Any] | list[Any]] = field(default_factory=dict)  # of JSON, by name
    companions: tuple[Companion, ...] = ()


class Inheritance(nn.Module):
    """A network's link to the model that it came from: that model's config, type and companion files."""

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
        """The companions' values, by file and by name."""
        files: dict[str, dict[str, Tensor]] = {}
        for each, values in zip(self.inherited.companions, self.buffers(), strict=True):
            files.setdefault(each.file, {})[each.name] = values
        return files


PromptEncoder = Literal["none", "mlp", "lstm"]


class Prompts(nn.Module):
    """Learned vectors that stand in for word embeddings (Liu et al., 2021). They start deferred."""

    def __init__(self, count: int, width: int, encoder: PromptEncoder) -> None:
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
    def final_vectors(self) -> Tensor:
        """What the encoder gives. Once training is over, that is all there is to keep."""
        weights = {name: get_source(parameter)().cpu() for name, parameter in self.named_parameters()}
        return torch.func.functional_call(self, weights)


class ClozeHead(nn.Module):
    def __init__(
        self, task: ClozeTask, seq_len: int, length_penalty: float, width: int, encoder: PromptEncoder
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


class HeadOutput(NamedTuple):
    """What a head gives where it is read. A vocabulary's logits are left to be made a chunk at a time."""

    values: Tensor  # [read, ...]: the logits, or what `layer` makes them from
    layer: OutputLayer | None = None

    def logits(self, rows: slice = slice(None)) -> Tensor:
        return self.values[rows] if self.layer is None else self.layer(self.values[rows])

    def loss(self, targets: Tensor, soft: SoftTargets | None = None) -> TokenLoss:
        if self.layer is None:
            return cross_entropy(self.values, targets, soft)
        return self.layer.loss(self.values, targets, soft)


class Network(nn.Module, ABC):
    kind: str
    architecture: TransformerConfig
    lora: LoRA | None = None
    unused_tensors: Sequence[str] = ()  # those of the files it was read from that it has no place for
    cloze: ClozeHead | None  # the pattern that it was fine-tuned with
    inheritance: Inheritance | None  # from the saved model that it was made of

    def __init__(self) -> None:
        super().__init__()
        self.cloze, self.inheritance = None, None

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def seq_len(self) -> int:
        """What its input is cut to."""
        return self.architecture.context

    @property
    @abstractmethod
    def body(self) -> nn.Module:
        """All but the head."""

    @property
    @abstractmethod
    def blocks(self) -> list[nn.Module]: ...

    @property
    @abstractmethod
    def token_embedding(self) -> nn.Module: ...

    @abstractmethod
    def vocabulary_tensors(self) -> list[Tensor]:
        """Those with a row for each token."""

    @abstractmethod
    def states(self, inputs: ModelInput, depth: int) -> Tensor:
        """[tokens, hidden] after this many blocks. Those after the last have had the final norm."""

    def states_at(self, inputs: ModelInput, depths: Sequence[int]) -> Tensor:
        """[tokens, depths, hidden]"""
        if len(depths) == 1:
            return self.states(inputs, depths[0])[:, None]
        states = self.traced(inputs, Trace()).states
        return torch.stack([states[depth] for depth in depths], dim=1)

    @abstractmethod
    def traced(self, inputs: ModelInput, trace: Trace) -> Trace:
        """Filled in, without running the head."""

    @abstractmethod
    def outputs(self, inputs: ModelInput, trace: Trace | None = None) -> HeadOutput: ...


class TokenPredictor(Network, ABC):
    """Tokens are flat, [tokens]. `scored` indexes those to predict at; None stands for all."""

    @abstractmethod
    def logits(self, tokens: Tensor, layout: Layout, scored: Tensor | None = None) -> Tensor:
        """[scored, vocabulary]"""

    @abstractmethod
    def loss(
        self,
        tokens: Tensor,
        layout: Layout,
        targets: Tensor,
        scored: Tensor | None = None,
        memory: XLMemory | None = None,
    ) -> TokenLoss:
        """`memory` is for one whose `architecture.memory` is not 0, which the adapter's never is."""


class NativeNetwork(Network):
    """One that is built on our transformer. By itself it has no head."""

    kind = "headless"

    def __init__(self, architecture: TransformerConfig) -> None:
        super().__init__()
        self.architecture = architecture
        self.transformer = Transformer(architecture)

    @property
    def body(self) -> nn.Module:
        return self.transformer

    @property
    def blocks(self) -> list[nn.Module]:
        return list(self.transformer.blocks)

    @property
    def token_embedding(self) -> nn.Module:
        return self.transformer.embeddings.tokens

    def vocabulary_tensors(self) -> list[Tensor]:
        return [] if self.architecture.audio else [self.transformer.embeddings.tokens.weight]

    def states(self, inputs: ModelInput, depth: int) -> Tensor:
        return self.transformer(inputs.tokens, inputs.layout, types=inputs.types, depth=depth)

    def traced(self, inputs: ModelInput, trace: Trace) -> Trace:
        self.transformer(inputs.tokens, inputs.layout, types=inputs.types, trace=trace)
        return trace

    def outputs(self, inputs: ModelInput, trace: Trace | None = None) -> HeadOutput:
        tokens, layout = inputs.tokens, inputs.layout
        return self.apply_head(
            self.transformer(tokens, layout, types=inputs.types, wanted=inputs.read, trace=trace)
        )

    def apply_head(self, hidden: Tensor) -> HeadOutput:
        return HeadOutput(hidden)


class _LanguageModel(NativeNetwork, TokenPredictor):
    head_bias = False

    def __init__(self, architecture: TransformerConfig) -> None:
        super().__init__(architecture)
        self.head = OutputLayer(architecture.embedding_dim, architecture.vocab_size, self.head_bias)
        if architecture.tie_embeddings:
            self.head.weight = self.transformer.embeddings.tokens.weight

    def vocabulary_tensors(self) -> list[Tensor]:
        return [*super().vocabulary_tensors(), *self.head.parameters()]

    def head_input(self, hidden: Tensor) -> Tensor:
        return hidden

    def apply_head(self, hidden: Tensor) -> HeadOutput:
        return HeadOutput(self.head_input(hidden), self.head)

    def logits(self, tokens: Tensor, layout: Layout, scored: Tensor | None = None) -> Tensor:
        return self.head(self.head_input(self.transformer(tokens, layout, wanted=scored)))

    def loss(
        self,
        tokens: Tensor,
        layout: Layout,
        targets: Tensor,
        scored: Tensor | None = None,
        memory: XLMemory | None = None,
    ) -> TokenLoss:
        table = self.token_embedding
        assert isinstance(table, Embedding)
        with table.beside(self.head):
            hidden = self.transformer(tokens, layout, wanted=scored, memory=memory)
        return self.head.loss(self.head_input(hidden), targets)


class CausalLM(_LanguageModel):
    kind = "causal"


class InfillingLM(_LanguageModel):
    """GLM: it reads a text with blanks in both directions, and writes what fills each from left to right."""

    kind = "infilling"


class MaskedLM(_LanguageModel):
    kind = "masked"
    head_bias = True

    def __init__(self, architecture: TransformerConfig) -> None:
        super().__init__(architecture)
        self.head_dense = Linear(architecture.hidden, architecture.embedding_dim)
        self.head_norm = make_norm(architecture, architecture.embedding_dim)
        self.head_activation = ACTIVATIONS[architecture.head_activation or architecture.activation]

    def head_input(self, hidden: Tensor) -> Tensor:
        return self.head_norm(self.head_activation(self.head_dense(hidden)))


class MaskedPairLM(MaskedLM):
    """Also judges whether the second half of a row follows the first."""

    kind = "pairs"

    def __init__(self, architecture: TransformerConfig) -> None:
        super().__init__(architecture)
        self.pooler = Linear(architecture.hidden, architecture.hidden)
        self.pair_head = OutputLayer(architecture.hidden, 2)

    def pair_logits(self, first_tokens: Tensor) -> Tensor:
        """[rows, hidden] to [rows, 2]"""
        return self.pair_head(self.pooler(first_tokens).tanh())


class Discriminator(NativeNetwork):
    """Scores each token for having been replaced."""

    kind = "discriminator"

    def __init__(self, architecture: TransformerConfig) -> None:
        super().__init__(architecture)
        self.head_dense = Linear(architecture.hidden, architecture.hidden)
        self.head_activation = ACTIVATIONS[architecture.activation]
        self.head = OutputLayer(architecture.hidden, 1)

    def forward(self, tokens: Tensor, layout: Layout) -> Tensor:
        return self.head(self.head_activation(self.head_dense(self.transformer(tokens, layout)))).squeeze(1)
