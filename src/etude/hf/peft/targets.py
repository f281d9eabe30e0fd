"""The weights that LoRA can adapt, under the names that `peft` knows them by, and choosing among them."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from torch import Tensor, nn

from etude.config.settings import validate_stored
from etude.errors import ConfigError
from etude.hf.convert import modules_by_hf_name
from etude.hf.families.base import Family
from etude.hf.families.registry import FAMILIES, find_export_family
from etude.hf.limits import DIMENSION
from etude.model.config import LoRA
from etude.model.experts import StackedLinear
from etude.model.layers import OutputLayer
from etude.model.lora import Target, adapt, is_transposed
from etude.model.networks import Network
from etude.ops.storage import full_shape
from etude.utils.rng import Stream

# The two stacks in which `transformers` holds experts, with what their parts are called in a model's files.
STACK_PARTS = {"gate_up_proj": (("gate_proj", "w1"), ("up_proj", "w3")), "down_proj": (("down_proj", "w2"),)}


def apply_lora(network: Network, lora: LoRA, stream: Stream) -> None:
    """Freeze the network's body, and add LoRA to the weights that `lora.targets` names."""
    if lora.first_block >= len(network.blocks):
        raise ConfigError("model.freeze leaves no block for model.lora to adapt.")
    for name, rank, _ in lora.sizes:
        validate_stored(DIMENSION, rank, f"lora: the rank of {name}")
    parameters, vocabulary = parameters_by_short_name(network), set(network.vocabulary_tensors())
    whole = {parameter for name in lora.trains_whole for parameter in parameters.get(name, ())}
    if lora.token_ids and (lora.trains_tables or whole & vocabulary):
        lora = replace(lora, trains_tables=True, token_ids=())
    adapt(network, lora, choose_targets(network, lora.targets, lora.first_block), stream)
    for parameter in whole:
        parameter.requires_grad_(True)


def choose_targets(network: Network, words: str | Sequence[str], first_block: int = 0) -> dict[str, Target]:
    """Return what this value of `model.lora.targets` means, by short names."""
    targets = {name: each for name, each in find_targets(network).items() if each.block >= first_block}
    chosen = set[str]()
    for word in [words] if isinstance(words, str) else words:
        matches = {name for name, target in targets.items() if _is_named(word, name, target)}
        if not matches:
            raise ConfigError(
                f"model.lora.targets has {word}, which is no layer that LoRA can adapt in this model. "
                f"Choose from: {', '.join(_list_choices(targets))}."
            )
        chosen |= matches
    return {short_name(network, name): target for name, target in targets.items() if name in chosen}


def find_targets(network: Network) -> dict[str, Target]:
    """Return the blocks' linear layers and stacks of experts, by their names in a `transformers` model."""
    places = {
        module: (index, path)
        for index, block in enumerate(network.blocks)
        for path, module in block.named_modules()
        if "lora" not in path.split(".")
    }
    targets: dict[str, Target] = {}
    for name, parts in modules_by_hf_name(network).items():
        if parts[0] in places:
            for own_name, target in _find_in(name, Target(*places[parts[0]], parts)):
                fused = targets.get(own_name)
                targets[own_name] = fused._replace(parts=[*fused.parts, *parts]) if fused else target
    return targets


def _find_in(name: str, target: Target) -> Iterator[tuple[str, Target]]:
    module: Any = target.parts[0]
    if isinstance(module, StackedLinear):
        experts = as_loaded(name.rpartition(".")[0].removesuffix(".*"))
        yield f"{experts}.{'down_proj' if target.path.endswith('.down') else 'gate_up_proj'}", target
    elif name.endswith("experts"):
        for leaf, stack in module.named_parameters(recurse=False):
            if len(full_shape(stack)) == 3:
                yield f"{name}.{leaf}", target._replace(path=f"{target.path}.{leaf}", parameter=leaf)
    elif is_transposed(module) or (isinstance(module, nn.Linear) and not isinstance(module, OutputLayer)):
        yield name, target


def as_loaded(name: str) -> str:
    """Return what `transformers` calls a module or tensor that a model's files call `name`."""
    return name.replace(".block_sparse_moe.", ".mlp.")


def short_name(network: Network, name: str) -> str:
    """Return the name of a module or tensor in a form that is the same under any head and on any backend."""
    family = _find_family(network)
    if family and family.is_in_a_tower(name):
        return name.removeprefix("model.").replace(".vision_model.", ".")
    # A multimodal model's text model may have been trained alone, or inside the whole.
    name = family.without_prefix(name) if family else name
    name = name.removeprefix(body_stem(network)).removeprefix("language_model.")
    return re.sub(r"\.decoder(?=\.(weight|bias)$)", "", as_loaded(name))  # BERT's name for its output layer


def saved_name_shortener(network: Network) -> Callable[[str], str]:
    """Return `short_name` for the names in files, some of which `transformers` changes as it loads them."""
    if network.hf_model is None:
        return cache(partial(short_name, network))
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    conversions = get_model_conversion_mapping(network.hf_model)
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    return cache(lambda name: short_name(network, rename_source_key(name, renamings, [])[0]))


def parameters_by_short_name(network: Network) -> dict[str, list[Tensor]]:
    """Return the parts of each tensor that `transformers` has for the network. A tied one appears twice."""
    return {
        short_name(network, f"{module}.{leaf}"): [getattr(part, leaf) for part in parts]
        for module, parts in modules_by_hf_name(network).items()
        for leaf, _ in parts[0].named_parameters(recurse=False)
    }


def vocabulary_matrices(network: Network) -> list[Tensor]:
    """Return the weight of the token embedding, and then of any output layer. A tied one appears twice."""
    return [tensor for tensor in network.vocabulary_tensors() if tensor.ndim == 2]


def body_prefix(network: Network) -> str:
    """Return how the names in the body begin, in a `transformers` model that has a head."""
    family = _find_family(network)
    return family.body_prefix if family else f"{network.hf_model.base_model_prefix}."


def body_stem(network: Network) -> str:
    """Return the start of `body_prefix`, which is what the names lack in a model without a head."""
    return f"{body_prefix(network).partition('.')[0]}."


def _find_family(network: Network) -> Family | None:
    if network.hf_model is None:
        return find_export_family(network.architecture)
    return FAMILIES.get(network.hf_model.config.model_type)


def _is_named(word: str, name: str, target: Target) -> bool:
    """Return whether an entry of `model.lora.targets` means the target. As in `peft`, a suffix will do."""
    if word in ("all", "all-linear"):
        return not target.is_stack
    if word in ("attention", "experts"):
        return target.is_attention if word == "attention" else target.is_stack
    module, _, leaf = name.rpartition(".")
    aliases = [alias for part in STACK_PARTS.get(leaf, ()) for alias in part] if target.is_stack else []
    return any(f".{module}.{own}".endswith(f".{word}") for own in (leaf, *aliases))


def _list_choices(targets: Mapping[str, Target]) -> list[str]:
    words = ["all", "attention", "experts", *(name.rpartition(".")[2] for name in targets)]
    return [word for word in dict.fromkeys(words) if any(_is_named(word, *each) for each in targets.items())]


def factor_prefixes(targets: Mapping[str, Target]) -> dict[str, str]:
    """Return what comes before `.lora_A` in an adapter's file, for each of the targets that it adapts.

    `peft` wraps a module once for each of its stacks, so all but the last lie inside another's `base_layer`.
    """
    prefixes: dict[str, str] = {}
    for name, target in reversed(list(targets.items())):
        prefix = name.rpartition(".")[0] if target.is_stack else name
        while target.is_stack and prefix in prefixes.values():
            prefix += ".base_layer"
        prefixes[name] = prefix
    return prefixes
