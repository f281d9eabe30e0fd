"""The interface that Etude's transformer and the transformers backend both meet, with its input and output.

Tokens travel flat, as [tokens, ...], and a `Layout` says which row each belongs to. A backbone turns them
into hidden states. The head that turns those into logits is apart from it: see `networks.py`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor, nn

from etude.model.cache import Cache
from etude.model.experts import RouterLosses
from etude.model.layout import Layout, Movable

_collected: ContextVar[dict[nn.Module, list[RouterLosses]] | None] = ContextVar("aux_losses", default=None)
_arrangement: ContextVar[Callable[[Tensor], Tensor] | None] = ContextVar("arrangement", default=None)


@dataclass(frozen=True)
class ModelInput(Movable):
    """One batch for a backbone."""

    layout: Layout
    tokens: Tensor  # [tokens] of ids, or for a speech model [frames, features]
    token_types: Tensor | None = None  # [tokens]
    output_positions: Tensor | None = None  # indices of the tokens whose outputs are needed; None for all


@dataclass(frozen=True, kw_only=True)
class AudioInput(ModelInput):
    """A batch of audio frames. A row of its layout is a clip, or a chunk of one."""

    clip_indices: Tensor  # [frames]: the clip that each frame belongs to
    clip_lengths: Tensor  # [clips], in frames


@dataclass(frozen=True, kw_only=True)
class WaveInput(ModelInput):
    """A batch of waveforms. Its `tokens` are their samples, and its layout is that of their frames."""

    samples: list[int]  # of each clip
    masked: Tensor | None = None  # [frames]: those to hide in training


class ModelOutput(NamedTuple):
    """What a backbone returns for a `ModelInput`."""

    hidden_states: Tensor  # [output positions, hidden], after the final norm
    layout: Layout  # of the tokens that the output positions index
    aux_losses: Sequence[RouterLosses] = ()  # one for each block that has experts


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a backbone can do beyond a plain forward pass. Callers ask this, and not for its class."""

    kv_cache: bool = False  # `forward` takes a cache
    tree_layouts: bool = False  # a row may be a tree of continuations, described by `Layout.reach`
    shared_prefixes: bool = False  # in training, a row may take its first tokens' keys from another
    separate_head: bool = False  # `Network.apply_head` can turn its hidden states into logits
    attention_scores: bool = False  # a `Trace` can record queries and keys whose product is the scores
    own_cache: bool = False  # the `transformers` model that it wraps can generate with its own cache
    router_losses: bool = False  # the `transformers` model that it wraps gives its routers' `aux_losses`
    tensor_parallel: bool = False  # its layers can be split over ranks
    context_parallel: bool = False  # its passes divide their tokens as a `TokenSplit` says


class Backbone(Protocol):
    """A model without its head."""

    capabilities: Capabilities

    def block_groups(self) -> list[list[nn.Module]]:
        """Return each stack of repeated blocks: the units that are sharded, compiled and recomputed."""

    def __call__(self, inputs: ModelInput, cache: Cache | None = None) -> ModelOutput:
        """Run `forward`. With a `cache`, the tokens continue those in it, and are added to it."""


@contextmanager
def collect_aux_losses(backbones: Iterable[nn.Module]) -> Iterator[dict[nn.Module, list[RouterLosses]]]:
    """Gather the `aux_losses` of every pass that these backbones make within the context.

    This lets `Objective` add them to any objective's loss, though the objective does not pass them on.
    """
    collected: dict[nn.Module, list[RouterLosses]] = {backbone: [] for backbone in backbones}
    token = _collected.set(collected)
    try:
        yield collected
    finally:
        _collected.reset(token)


def wants_aux_losses(backbone: nn.Module) -> bool:
    """Return whether an enclosing `collect_aux_losses` asked for this backbone's."""
    return backbone in (_collected.get() or ())


def report_aux_losses(backbone: nn.Module, losses: Sequence[RouterLosses]) -> None:
    """Hand the losses of one pass to the enclosing `collect_aux_losses`, if it asked for this backbone's."""
    collected = _collected.get()
    if collected is not None and backbone in collected:
        collected[backbone] += losses


@contextmanager
def embedding_as(arrange: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Declare that within the context, a backbone embeds its flat tokens as `arrange` lays them out."""
    token = _arrangement.set(arrange)
    try:
        yield
    finally:
        _arrangement.reset(token)


def as_embedded(x: Tensor) -> Tensor:
    """For a hook on a token embedding: arrange a batch's [tokens, ...] as those that it is embedding."""
    arrange = _arrangement.get()
    return x if arrange is None else arrange(x)
