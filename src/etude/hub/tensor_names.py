"""What the name of a saved tensor says of it, above all of one that a network has no place for."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

# Older versions of `transformers` saved these constants with the weights.
_CONSTANT = re.compile(
    r"(^|\.)(position_ids|token_type_ids|inv_freq|masked_bias|causal_mask|(attn|attention)\.bias)$"
)
_MOST_NAMED = 6


def predicts_ahead(tensor: str, config: Mapping[str, Any]) -> bool:
    """Whether it is of the layers that guess later tokens, which only serving engines run."""
    if re.match(r"(model\.)?mtp[._]", tensor):
        return True
    layers, layer = config.get("num_hidden_layers"), re.match(r"(?:model\.)?layers\.(\d{1,9})\.", tensor)
    spare = config.get("num_nextn_predict_layers")
    return bool(spare and layer and isinstance(layers, int) and int(layer[1]) >= layers)


def learned(tensors: Iterable[str]) -> list[str]:
    """Those that hold something which the model learned, in order."""
    return sorted(name for name in tensors if not _CONSTANT.search(name))


def is_in_a_block(tensor: str) -> bool:
    """As against one of a head, which another task has no use for."""
    return bool(re.search(r"\.\d+\.", tensor))


def ending_of(tensor: str) -> str:
    """The part of a tensor's name that is the same in every layer, and under any prefix."""
    return ".".join(tensor.split(".")[-2:])


def stray_warning(model: str, tensors: list[str]) -> str:
    return (
        f"the weights of {model} have tensors that its config.json has no place for, and that go unused here "
        f"as in transformers: {listed(tensors)}. If the model was trained with them, correct its config."
    )


def listed(tensors: list[str]) -> str:
    more = len(tensors) - _MOST_NAMED
    return ", ".join(tensors[:_MOST_NAMED]) + (f" and {more:,} more" if more > 0 else "")
