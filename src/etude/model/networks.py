"""A network is a backbone with a head: the unit that is trained, saved, exported and loaded.

This file has the base classes, the language models, and what a network may carry beside them: a base model's
inheritance, and a cloze task. `heads.py` has the networks for labelling tasks and for audio, and
`hf/backend/` those that run on the transformers backend.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from etude.model.backbone import Backbone, Capabilities, ModelInput
from etude.model.cache import XLMemory
from etude.model.config import LoRA, TaskConfig, TransformerConfig
from etude.model.layers import ACTIVATIONS, Embedding, Linear, OutputLayer, make_norm
from etude.model.layout import Layout
from etude.model.lazy_weights import get_source
from etude.model.transformer import Trace, Transformer, run_to_depth, run_traced, run_with_memory
from etude.ops.cross_entropy import SoftTargets, TokenLoss, cross_entropy, log_probs

DTypeName = Literal["float32", "bfloat16", "float16"]
PromptEncoder = Literal["none", "mlp", "lstm"]


class HeadOutput(NamedTuple):
    """A head's result at the output positions. A vocabulary's logits are made later, a chunk at a time."""

    values: Tensor  # [output positions, ...]: the logits, or what `layer` makes them from
    layer: OutputLayer | None = None

    def logits(self, rows: slice = slice(None)) -> Tensor:
        """Return the logits of these output positions."""
        return self.values[rows] if self.layer is None else self.layer(self.values[rows])

    def loss(self, targets: Tensor, soft: SoftTargets | None = None) -> TokenLoss:
        """Return the cross-entropy with `targets`, mixed with the divergence from any `soft` targets."""
        if self.layer is None:
            return cross_entropy(self.values, targets, soft)
        return self.layer.loss(self.values, targets, soft)

    def log_probs(self, targets: Tensor, temperature: float = 1.0) -> Tensor:
        """Return the log-probability of each of the `targets`, for a loss that is any function of those."""
        if self.layer is None:
            return log_probs(self.values / temperature, targets)
        return self.layer.log_probs(self.values, targets, temperature)


class Network(nn.Module, ABC):
    """A backbone with a head, whichever code runs it."""

    kind: str  # what its head is for, such as causal, masked or classification
    architecture: TransformerConfig
    capabilities: Capabilities  # its backbone's
    lora: LoRA | None = None
    is_quantized: bool = False  # its frozen blocks have NF4's values, which those kept in fp32 do not show
    unused_tensors: Sequence[str] = ()  # those in the files it was read from that it has no place for
    saved_pad_id: int | None = None  # the pad token in the config of the files it was read from
    cloze: "ClozeHead | None"  # the pattern that it was fine-tuned with
    inheritance: "Inheritance | None"  # from the saved model that it started from

    def __init__(self) -> None:
        super().__init__()
        self.cloze, self.inheritance = None, None

    @property
    def device(self) -> torch.device:
        """The device that holds the parameters."""
        return next(self.parameters()).device

    @property
    def task(self) -> TaskConfig:
        """The task that it was made for, with its labels. A plain language model has none."""
        assert self.architecture.task is not None
        return self.architecture.task

    @property
    def seq_len(self) -> int:
        """The number of tokens that its input is truncated to."""
        return self.architecture.context

    @property
    def fills_blanks(self) -> bool:
        """Whether it is an infilling model (GLM), whose rows have blanks and the spans that fill them."""
        return self.kind == InfillingLM.kind

    @property
    def hf_model(self) -> Any:
        """The `transformers` model that it wraps, whose config and names need no conversion, or None."""
        return None

    @property
    def blocks(self) -> list[nn.Module]:
        """All of the backbone's blocks in order, whichever group they belong to."""
        return [block for group in self.backbone.block_groups() for block in group]

    @property
    @abstractmethod
    def backbone(self) -> Backbone:
        """What to call with a `ModelInput` for hidden states."""

    @property
    @abstractmethod
    def body(self) -> nn.Module:
        """The module that holds all the weights but the head's."""

    @property
    @abstractmethod
    def token_embedding(self) -> nn.Module:
        """The module that turns tokens into vectors."""

    @abstractmethod
    def vocabulary_tensors(self) -> list[Tensor]:
        """Return the parameters that have a row for each token of the vocabulary."""

    @abstractmethod
    def outputs(self, inputs: ModelInput, trace: Trace | None = None) -> HeadOutput:
        """Run the backbone and the head, and fill in any `trace` on the way."""

    @abstractmethod
    def traced(self, inputs: ModelInput, trace: Trace) -> Trace:
        """Fill in `trace` without running the head, and return it."""

    @abstractmethod
    def states(self, inputs: ModelInput, depth: int) -> Tensor:
        """Return [tokens, hidden] after `depth` blocks. The states after the last have had the final norm."""

    def states_at(self, inputs: ModelInput, depths: Sequence[int]) -> Tensor:
        """Return the `states` at several depths, as [tokens, depths, hidden]."""
        if len(depths) == 1:
            return self.states(inputs, depths[0])[:, None]
        states = self.traced(inputs, Trace()).states
        return torch.stack([states[depth] for depth in depths], dim=1)

    def apply_head(self, hidden: Tensor) -> HeadOutput:
        """Run the head on the backbone's hidden states. This needs `capabilities.separate_head`."""
        raise NotImplementedError

    def allow_frozen_dropout_on_mps(self) -> None:
        """Avoid PyTorch's fused attention where it would refuse dropout. Etude's own always does."""


def find_networks(root: nn.Module) -> list[Network]:
    """Return the networks within `root`, such as an objective's, in the order of its modules."""
    return [module for module in root.modules() if isinstance(module, Network)]


class TokenPredictor(Network, ABC):
    """A language model. Tokens are flat, and `scored` indexes those to predict at, or is None for all."""

    @abstractmethod
    def plain_output_layer(self) -> OutputLayer | None:
        """Return the layer whose fused loss is the model's, or None if the logits need more than that."""

    def logits(self, tokens: Tensor, layout: Layout, scored: Tensor | None = None) -> Tensor:
        """Return the logits, [scored, vocabulary]."""
        return self.outputs(ModelInput(layout, tokens, output_positions=scored)).logits()

    def loss(
        self,
        tokens: Tensor,
        layout: Layout,
        targets: Tensor,
        scored: Tensor | None = None,
        memory: XLMemory | None = None,
    ) -> TokenLoss:
        """Return the cross-entropy with `targets`. `memory` is for a model with an `architecture.memory`."""
        assert memory is None
        return self.outputs(ModelInput(layout, tokens, output_positions=scored)).loss(targets)


class NativeNetwork(Network):
    """A network on Etude's own transformer. Subclasses add a head, and override `apply_head`."""

    kind = "headless"

    def __init__(self, architecture: TransformerConfig) -> None:
        super().__init__()
        self.architecture = architecture
        self.transformer = Transformer(architecture)
        self.capabilities = self.transformer.capabilities

    @property
    def backbone(self) -> Backbone:
        return self.transformer

    @property
    def body(self) -> nn.Module:
        return self.transformer

    @property
    def token_embedding(self) -> nn.Module:
        return self.transformer.embeddings.tokens

    def vocabulary_tensors(self) -> list[Tensor]:
        return [] if self.architecture.audio else [self.transformer.embeddings.tokens.weight]

    def outputs(self, inputs: ModelInput, trace: Trace | None = None) -> HeadOutput:
        return self.apply_head(self.hidden_states(inputs, trace))

    def hidden_states(self, inputs: ModelInput, trace: Trace | None = None) -> Tensor:
        """Return the transformer's states at the output positions, and fill in any `trace` on the way."""
        output = self.transformer(inputs) if trace is None else run_traced(self.transformer, inputs, trace)
        return output.hidden_states

    def traced(self, inputs: ModelInput, trace: Trace) -> Trace:
        run_traced(self.transformer, inputs, trace)
        return trace

    def states(self, inputs: ModelInput, depth: int) -> Tensor:
        return run_to_depth(self.transformer, inputs, depth)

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

    def plain_output_layer(self) -> OutputLayer:
        return self.head

    def head_input(self, hidden: Tensor) -> Tensor:
        """Apply the layers between the backbone and the projection onto the vocabulary, if there are any."""
        return hidden

    def apply_head(self, hidden: Tensor) -> HeadOutput:
        inputs, divisor = self.head_input(hidden), self.architecture.logit_divisor
        return HeadOutput(inputs if divisor == 1 else inputs / divisor, self.head)

    def loss(
        self,
        tokens: Tensor,
        layout: Layout,
        targets: Tensor,
        scored: Tensor | None = None,
        memory: XLMemory | None = None,
    ) -> TokenLoss:
        inputs, transformer = ModelInput(layout, tokens, output_positions=scored), self.transformer
        assert isinstance(self.token_embedding, Embedding)
        with self.token_embedding.sparse_if_tied(self.head):
            output = transformer(inputs) if memory is None else run_with_memory(transformer, inputs, memory)
        return self.apply_head(output.hidden_states).loss(targets)


class CausalLM(_LanguageModel):
    """A language model that predicts each next token."""

    kind = "causal"


class InfillingLM(_LanguageModel):
    """GLM: it reads a text with blanks in both directions, and writes what fills each from left to right."""

    kind = "infilling"


class MaskedLM(_LanguageModel):
    """A language model that predicts masked tokens, with BERT's head."""

    kind = "masked"
    head_bias = True

    def __init__(self, architecture: TransformerConfig) -> None:
        super().__init__(architecture)
        self.head_dense = Linear(
            architecture.hidden, architecture.embedding_dim, architecture.head_dense_bias
        )
        self.head_norm = make_norm(architecture, architecture.embedding_dim)
        self.head_activation = ACTIVATIONS[architecture.head_activation or architecture.activation]

    def head_input(self, hidden: Tensor) -> Tensor:
        return self.head_norm(self.head_activation(self.head_dense(hidden)))


class MaskedPairLM(MaskedLM):
    """A masked language model that also judges whether the second half of a row follows the first."""

    kind = "pairs"

    def __init__(self, architecture: TransformerConfig) -> None:
        super().__init__(architecture)
        self.pooler = Linear(architecture.hidden, architecture.hidden)
        self.pair_head = OutputLayer(architecture.hidden, 2)

    def pair_logits(self, first_tokens: Tensor) -> Tensor:
        """Return [rows, 2] logits from the state of each row's first token, [rows, hidden]."""
        return self.pair_head(self.pooler(first_tokens).tanh())


class Discriminator(NativeNetwork):
    """ELECTRA's discriminator."""

    kind = "discriminator"

    def __init__(self, architecture: TransformerConfig) -> None:
        super().__init__(architecture)
        self.head_dense = Linear(architecture.hidden, architecture.hidden)
        self.head_activation = ACTIVATIONS[architecture.activation]
        self.head = OutputLayer(architecture.hidden, 1)

    def forward(self, tokens: Tensor, layout: Layout) -> Tensor:
        """Return each token's logit for having been replaced, [tokens]."""
        hidden = self.transformer(ModelInput(layout, tokens)).hidden_states
        return self.head(self.head_activation(self.head_dense(hidden))).squeeze(1)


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
