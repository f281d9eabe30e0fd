"""For the transformers backend: a miniature of a model, on which its shortcuts are tried.

A miniature has all the model's layers and options, but is narrow, and has random weights. Every length in its
config, such as a window, is so short that a few tokens go past it.
"""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from etude.errors import ModelError
from etude.hf.backend.loading import (
    build_hf_model,
    count_heads,
    find_text_model,
    to_hf_config,
    transformers_errors,
)
from etude.model.lazy_weights import swap_values

ORDINARY_TOKENS = range(32, 64)  # ids that a miniature has, and to which its config gives no role
_POSITIONS = 24
_SHORT = 4  # a window, a chunk, or any other count that is not known to be something else
_ALIGNED = 4  # values, as the kernel for experts needs them
_MAX_PARAMETERS = 2**26

# Architectures name their fields differently, but recognisably.
_TOKEN_ID = re.compile(r"token_(id|index)$|^(pad|bos|eos|unk|mask)_index$")
_HEADS = re.compile(r"(^n_head|heads|query_groups)(_per_layer)?$")
_WIDTH = re.compile(
    r"^(\w*hidden_size|dim|d_model|n_embd|\w*(emb|embed|embedding|proj)_(dim|size)|lru_width|mamba_d_ssm"
    r"|prediction_head_size|intra_bottleneck_size)$"
)
_INNER = re.compile(
    r"intermediate_size|ffn_(dim|hidden)|_inner$|^dff$|_ff$|feed_forward|rank$|state|^hidden_dim"
)
_LIMITS = {
    _INNER: 32,
    re.compile(r"^(max_(position_embeddings|seq_len|target_positions)|n_positions|n_ctx)$"): _POSITIONS,
    re.compile(r"^(model_max|context)_length$"): _POSITIONS,
    re.compile(r"^original_max_position_embeddings$"): 2 * _SHORT,
    re.compile(r"^(\w+_)?(n_groups?|topk_group|expert_group)$"): 1,
}
_EXPERTS = re.compile(r"(local|routed|num)_experts$|expert_num$")
_PER_TOKEN = re.compile(r"experts_per_tok|^moe_(top_?)?k$|^top_k_experts$")
_KEPT = re.compile(r"layer|head|dim|d_kv|d_rel|channels|kernel|types|buckets|multipl|theta|scal(ar|ing)$|cap")
_QUIET_NORM = re.compile(r"\.(q|k|query|key|post)_\w*norm")  # of queries and keys, or of a branch's output
_OTHER_MODALITY = re.compile(r"vision|visual|audio|image|vq")


def build_miniature(config: Mapping[str, Any], kind: str, heads: int) -> Any:
    """Build the miniature, in evaluation mode. Raise `ModelError` if it would not be small."""
    model = build_hf_model(shrink_config(config, heads), kind)
    text, body = set(find_text_model(model).parameters()), set(model.base_model.parameters())
    drawn = {parameter for parameter in model.parameters() if parameter in text or parameter not in body}
    if sum(map(Tensor.numel, drawn)) > _MAX_PARAMETERS:
        raise ModelError("its config has sizes under names that Etude does not know")
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if parameter in drawn and parameter.is_floating_point():
            swap_values(parameter, _draw(name, parameter.shape, generator))
        else:  # as of a vision tower, which text does not pass
            swap_values(parameter, torch.zeros((), dtype=parameter.dtype).expand(parameter.shape))
    return model.eval()


def _draw(name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
    """Draw a weight with which a mistake in any layer shows in the last, and rounding does not.

    None is zero, as a new model's may be. Large biases or branches would make all tokens alike within a few
    layers, and sharp attention would magnify rounding in each.
    """
    noise = torch.randn(shape, generator=generator)
    if len(shape) > 1:
        return noise.mul_(0.6 * shape[-1] ** -0.5)
    if "bias" in name:
        return noise.mul_(0.02)
    return noise.mul_(0.1).add_(0.4 if _QUIET_NORM.search(name) else 1.0)


def shrink_config(config: Mapping[str, Any], heads: int, experts: int = 2) -> dict[str, Any]:
    """Return the config with this many heads of the same size as before, and all else in proportion or small.

    A token goes to at most two experts. If those are all, no tie in a router can make results differ.
    """
    with transformers_errors():
        hf_config = to_hf_config(config)
        full, text = hf_config.to_dict(), hf_config.get_text_config()
        own_heads = count_heads(text) or getattr(text, "num_heads", None)
        factor = max(1.0, (own_heads or text.hidden_size / 64) / heads)
    full.pop("quantization_config", None)
    numbers = list(_list_numbers(full))
    # Sizes and ids that differ go on differing, or a head that drops some of its logits would drop none.
    sizes = sorted({value for name, value in numbers if "vocab" in name and value > ORDINARY_TOKENS.stop})
    ids = sorted({value for name, value in numbers if _TOKEN_ID.search(name) and value > _SHORT})

    def shrink(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            skipped = _OTHER_MODALITY.search(name) or name in ("id2label", "label2id")
            return value if skipped else {key: shrink(str(key), each) for key, each in value.items()}
        if isinstance(value, list):
            per_layer = any(kind.search(name) for kind in (_TOKEN_ID, _HEADS, _INNER)) or "window" in name
            return [shrink(name, each) for each in value] if per_layer else value
        if name == "n_inner":  # None stands for four times the width
            return _LIMITS[_INNER]
        if type(value) is not int or value <= 0:
            return value
        if _TOKEN_ID.search(name):
            return _SHORT + 1 + ids.index(value) if value in ids else value
        if "vocab" in name:
            return ORDINARY_TOKENS.stop + 8 * sizes.index(value) if value in sizes else value
        if _EXPERTS.search(name) or _PER_TOKEN.search(name):
            return min(value, experts if _EXPERTS.search(name) else 2)
        if limit := next((limit for kind, limit in _LIMITS.items() if kind.search(name)), None):
            return min(value, limit)
        if _HEADS.search(name):
            return max(1, round(value / factor))
        if _WIDTH.search(name):
            return min(value, _ALIGNED * math.ceil(value / factor / _ALIGNED))
        return value if _KEPT.search(name) else min(value, _SHORT)

    small: dict[str, Any] = shrink("", full)
    return small


def _list_numbers(section: Mapping[str, Any]) -> Iterator[tuple[str, int]]:
    for name, value in section.items():
        if isinstance(value, dict):
            yield from _list_numbers(value)
        for each in value if isinstance(value, list) else [value]:
            if type(each) is int:
                yield str(name), each
