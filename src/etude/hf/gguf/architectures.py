"""The architectures that export as GGUF: what llama.cpp's graph for each computes, and what it reads.

A model's family fixes most of its options. The table says which values of the others llama.cpp follows.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from etude.hf.convert import export_tensors
from etude.hf.download import WEIGHTS_FILE
from etude.hf.families.base import Family
from etude.hf.families.registry import FAMILIES, is_headless, read_kind, why_not_native
from etude.hf.gguf import Metadata, refusal
from etude.hf.tensor_files import LazyTensor, format_names
from etude.model.config import TransformerConfig
from etude.model.networks import Network
from etude.model.rotary import Rotary

# llama.cpp has only the tanh approximation. BERT's own GELU is the exact one, and its vectors barely change.
_TANH_GELU = ("gelu_new", "gelu_pytorch_tanh")
_LANGUAGE_KINDS = ("causal", "masked", "pairs")  # the last two are exported as embedders
_GEMMA_PERIOD = 6  # the last layer of each run of so many has no window
_GEMMA_27B_LAYERS = 62  # by which llama.cpp knows the one Gemma whose scores have another scale


@dataclass(frozen=True)
class Architecture:
    """One of llama.cpp's graphs."""

    name: str  # as in `general.architecture`
    activations: tuple[str, ...]
    rope_types: tuple[str, ...] = ()
    prefix: str = "model."  # of the body's tensors, in the `gguf` package's table of names
    attention_biases: bool = True  # whether it adds them, if the file has them
    any_head_dim: bool = True  # whether the heads need not add up to the hidden size
    adjacent_pairs: bool = False  # whether it rotates neighbouring features, and not a head's two halves


_SCALED = ("default", "linear", "yarn")
_LLAMA = Architecture("llama", ("silu",), (*_SCALED, "llama3"), adjacent_pairs=True)
_GEMMA3 = Architecture("gemma3", _TANH_GELU, ("default", "linear"), attention_biases=False)
ARCHITECTURES = {  # by model type
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": Architecture("qwen2", ("silu",), _SCALED, any_head_dim=False),
    "qwen3": Architecture("qwen3", ("silu",), _SCALED, attention_biases=False),
    "gemma3": _GEMMA3,
    "gemma3_text": _GEMMA3,
    "gpt2": Architecture("gpt2", _TANH_GELU, prefix="transformer."),
    "bert": Architecture("bert", ("gelu", *_TANH_GELU), prefix=""),
}


@dataclass(frozen=True)
class Graph:
    """A model that one of llama.cpp's architectures computes."""

    architecture: Architecture
    family: Family
    config: TransformerConfig

    @classmethod
    def of(cls, hf_config: Mapping[str, Any]) -> "Graph":
        """Find the graph for a config of `transformers`, or raise a `ModelError` that says why none fits."""
        model_type = hf_config["model_type"]
        if model_type not in ARCHITECTURES:
            raise refusal(f"its model type is {model_type}, and the export knows {', '.join(ARCHITECTURES)}")
        if unsupported := why_not_native(hf_config):
            raise refusal(f"it has {unsupported}")
        if not is_headless(hf_config) and read_kind(hf_config) not in _LANGUAGE_KINDS:
            raise refusal(f"its {read_kind(hf_config)} head would be lost")
        family = FAMILIES[model_type]
        graph = cls(ARCHITECTURES[model_type], family, family.read_config(hf_config))
        graph._check_blocks()
        graph._check_rotary()
        graph._check_windows()
        return graph

    def metadata(self) -> Metadata:
        """Return the sizes and constants that llama.cpp builds the graph from."""
        config = self.config
        epsilon = "layer_norm_epsilon" if config.norm == "layer" else "layer_norm_rms_epsilon"
        values: Metadata = {
            "vocab_size": config.vocab_size,
            "context_length": config.max_positions,
            "block_count": config.layers,
            "embedding_length": config.hidden,
            "feed_forward_length": config.ffn,
            "attention.head_count": config.heads,
            "attention.head_count_kv": config.kv_heads,
            "attention.key_length": config.head_dim,
            "attention.value_length": config.head_dim,
            "attention.causal": config.causal,
            f"attention.{epsilon}": float(config.norm_eps),
        }
        if config.positions == "rotary":
            values |= _rotary_metadata(config.rotary) | {"rope.dimension_count": config.head_dim}
        if config.window_rotary:
            values["attention.sliding_window"] = config.window
            values["rope.freq_base_swa"] = float(config.window_rotary.rope_theta)
        types = {"tokenizer.ggml.token_type_count": config.token_types} if config.token_types else {}
        return {f"{{arch}}.{key}": value for key, value in values.items()} | types

    def tensors(self, network: Network) -> dict[str, LazyTensor]:
        """Return the weights in llama.cpp's arrangement, with LoRA merged, under `transformers`' names."""
        if network.cloze:
            raise refusal("its cloze pattern would be lost")
        companions = network.inheritance.inherited.companions if network.inheritance else ()
        unused = [each.name for each in companions if each.file == WEIGHTS_FILE]
        if lost := [name for name in unused if not self._is_spare(name) and name != "lm_head.weight"]:
            raise refusal(f"it has weights that would be lost: {format_names(lost)}")
        tensors = {}
        for name, tensor in export_tensors(network).items():
            if not self._is_spare(name):
                prefix = "" if name.startswith("lm_head.") else self.architecture.prefix
                tensors[prefix + self.family.without_prefix(name)] = self._rearranged(name, tensor)
        if self.config.rotary.rope_type == "llama3":
            tensors["rope_freqs.weight"] = LazyTensor.of(
                _llama3_divisors(self.config.rotary, self.config.head_dim)
            )
        return tensors

    def _is_spare(self, name: str) -> bool:
        """Return whether a tensor plays no part in generating or embedding text."""
        own = self.family.without_prefix(name)
        return own.startswith(("pooler.", "cls.")) or self.family.is_in_a_tower(name)

    def _rearranged(self, name: str, tensor: LazyTensor) -> LazyTensor:
        module, _, leaf = name.rpartition(".")
        if leaf == "weight" and module.endswith(self.family.transposed):
            return LazyTensor(tensor.shape[::-1], lambda: tensor.read().T)
        if self.architecture.adjacent_pairs and module.endswith(("q_proj", "k_proj")):
            return tensor._replace(read=partial(_interleave_halves, tensor.read, self.config.head_dim))
        if self.config.norm == "offset_rms" and module.endswith("norm"):
            return tensor._replace(read=lambda: tensor.read().float() + 1)
        return tensor

    def _check_blocks(self) -> None:
        config, own = self.config, self.architecture
        if config.activation not in own.activations:
            raise refusal(
                f"its activation is {config.activation}, and llama.cpp's {own.name} has {own.activations[0]}"
            )
        if config.qkv_bias and not own.attention_biases:
            raise refusal(f"it has attention biases, which llama.cpp's {own.name} lacks")
        if not own.any_head_dim and config.heads * config.head_dim != config.hidden:
            raise refusal(f"its heads do not add up to its hidden size, as llama.cpp's {own.name} needs")
        is_27b = own is _GEMMA3 and config.layers == _GEMMA_27B_LAYERS
        assumed = config.hidden // config.heads if is_27b else config.head_dim
        if config.attention_dim not in (None, assumed):
            raise refusal(
                f"its query_pre_attn_scalar is {config.attention_dim}, and llama.cpp would take {assumed}"
            )

    def _check_rotary(self) -> None:
        config, own = self.config, self.architecture
        rotary = config.rotary
        if config.positions == "rotary" and rotary.rope_type not in own.rope_types:
            raise refusal(f"llama.cpp's {own.name} lacks its rope_type, {rotary.rope_type}")
        if config.window_rotary and config.window_rotary.rope_type != "default":
            raise refusal("its windowed layers have scaled rotary positions, which llama.cpp's lack")
        if rotary.rope_type == "yarn":
            assert rotary.factor
            sharpening = 1 + 0.1 * math.log(rotary.factor)
            fixed = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": sharpening}
            for name, usual in fixed.items():
                value = getattr(rotary, name)
                if value is not None and not math.isclose(value, usual, rel_tol=1e-4):
                    raise refusal(f"its YaRN has {name}={value}, and llama.cpp's has the default")

    def _check_windows(self) -> None:
        config = self.config
        if self.architecture is _GEMMA3:
            usual = tuple(layer for layer in range(config.layers) if (layer + 1) % _GEMMA_PERIOD)
            if config.layers < _GEMMA_PERIOD:
                raise refusal(
                    f"it has fewer than {_GEMMA_PERIOD} layers, with which llama.cpp's gemma3 crashes"
                )
            if config.windowed_layers != usual:
                raise refusal("its layer_types are not five windowed layers to each full one")
        elif config.window and config.window < config.context:
            raise refusal(f"it has sliding_window={config.window}, which llama.cpp's llama would ignore")


def _rotary_metadata(rotary: Rotary) -> Metadata:
    values: Metadata = {"rope.freq_base": float(rotary.rope_theta)}
    if rotary.rope_type in ("linear", "yarn"):
        values |= {"rope.scaling.type": rotary.rope_type, "rope.scaling.factor": float(rotary.factor or 1)}
    if rotary.rope_type == "yarn":
        values["rope.scaling.original_context_length"] = rotary.original_max_position_embeddings
    return values


def _llama3_divisors(rotary: Rotary, head_dim: int) -> Tensor:
    """Return what Llama 3's scaling divides each pair's frequency by, which llama.cpp takes as a tensor."""
    low, high, original = (
        rotary.low_freq_factor,
        rotary.high_freq_factor,
        rotary.original_max_position_embeddings,
    )
    assert low and high and original and rotary.factor
    turns = original / math.tau / rotary.rope_theta ** (torch.arange(0, head_dim, 2) / head_dim)
    slowness = ((high - turns) / (high - low)).clamp(0, 1)
    return 1 / (1 - slowness + slowness / rotary.factor)


def _interleave_halves(read: Callable[[], Tensor], head_dim: int) -> Tensor:
    """Reorder each head's rows so that the two that rotate together are neighbours."""
    return read().unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
