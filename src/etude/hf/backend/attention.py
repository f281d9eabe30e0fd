"""For the transformers backend: Etude's attention within a `transformers` model.

The library lets a program register two functions: one that makes a pass's masks, and one that attends under
such a mask. Ours makes an `AttentionContext`, which the model hands to its blocks in place of a tensor. So a
block that is run again for activation checkpointing finds it among its arguments.
"""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from etude.errors import ModelError
from etude.hf.backend.loading import count_heads
from etude.model.attention import AttentionContext
from etude.model.cache import Cache
from etude.model.layout import Layout
from etude.model.masks import choose_mask

_NAME = "etude"
_HEAD_DIM = re.compile(r"head_(dim|size)$|kv_channels")
# What models pass on to their attention that leaves the scores as they are, or that the mask says too.
_HARMLESS = re.compile(
    r"position_ids|cache_position|use_cache|is_causal|sliding_window|deterministic|return_dict"
    r"|logits_to_keep|output_\w+|\w*token_type_ids|position_embeddings"
)
_FEATURES = {"softcap": "caps its scores", "s_aux": "has sinks", "position_bias": "adds a bias to its scores"}


class _Pass(NamedTuple):
    layout: Layout
    cache: Cache | None
    head_dim: int
    contexts: dict[int | None, AttentionContext]  # by window


class _Layer(NamedTuple):
    """What a mask needs to know of a `transformers` attention module, as an `AttentionLayer`."""

    index: int  # type: ignore[assignment]
    scale: float
    active_dropout: float


_current: ContextVar[_Pass | None] = ContextVar("backend_pass", default=None)


def install_attention(text_model: nn.Module) -> None:
    """Make the model attend as `attending` says. Outside that context it takes its own eager attention."""
    from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

    AttentionInterface.register(_NAME, _attend)
    AttentionMaskInterface.register(_NAME, _make_mask)
    for module in text_model.modules():
        if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
            config._attn_implementation = {"": _NAME}  # and not for a vision tower


def find_head_dim(config: Any) -> int:
    """Return the size of the model's largest heads, which decides whether a kernel can take them all."""
    fields = config.to_dict()
    sections = [fields, *(fields.get("per_layer_config") or {}).values()]
    sizes = [size for each in sections for name, size in each.items() if _HEAD_DIM.search(name)]
    usual = config.hidden_size // count_heads(config, 1)
    return int(max(filter(None, sizes), default=usual))


@contextmanager
def attending(layout: Layout, cache: Cache | None, head_dim: int) -> Iterator[None]:
    """Within the context, a model's input is the layout's flat tokens, in whatever rows it is given."""
    token = _current.set(_Pass(layout, cache, head_dim, {}))
    try:
        yield
    finally:
        _current.reset(token)


def _make_mask(*arguments: Any, local_size: int | None = None, **options: Any) -> Any:
    current = _current.get()
    if current is None:
        from transformers.masking_utils import eager_mask

        return eager_mask(*arguments, local_size=local_size, **options)
    layout, cache, head_dim, contexts = current
    # In both directions, their size is the greatest distance. In one, it counts the token itself, as ours.
    window = local_size and local_size + (not layout.causal)
    if window not in contexts:
        own = replace(layout, window=window)
        contexts[window] = AttentionContext(own, choose_mask(own, cache, head_dim))
    return contexts[window]


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """Take [rows, heads, width, head_dim] tensors, and return [rows, width, heads, head_dim]."""
    if not isinstance(attention_mask, AttentionContext):
        if _current.get() is not None:
            raise ModelError("it makes its own attention masks")
        plain = sys.modules[type(module).__module__].eager_attention_forward
        return tuple(plain(module, query, key, value, attention_mask, **options))
    scale, dropout = options.pop("scaling", None), options.pop("dropout", 0.0)
    for name, option in options.items():
        if option is not None and not _HARMLESS.fullmatch(name):
            raise ModelError(f"its attention {_FEATURES.get(name, f'takes {name}')}")
    rows, heads, width, head_dim = query.shape
    queries, keys, values = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
    if value.size(3) < head_dim:  # as in latent attention. The kernels take one size for all three.
        values = F.pad(values, (0, head_dim - value.size(3)))
    # Only a cache needs the index, and with it a compiler would build each block anew.
    index = (getattr(module, "layer_idx", 0) or 0) if getattr(attention_mask.mask, "cache", None) else 0
    layer = _Layer(index, head_dim**-0.5 if scale is None else scale, dropout)
    mixed = attention_mask.mask.attend(layer, queries, keys, values).unflatten(0, (rows, width))
    return mixed.unflatten(2, (heads, -1))[..., : value.size(3)].contiguous(), None
