"""The weights that LoRA can adapt, under the names that `peft` knows them by, and choosing among them."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from etude.errors import ConfigError
from etude.hf.convert import modules_by_hf_name
from etude.hf.families.registry import find_export_family
from etude.model.config import LoRA
from etude.model.layers import OutputLayer, StackedLinear
from etude.model.lora import Target, adapt, is_transposed
from etude.model.networks import Network
from etude.utils.rng import Stream

# The two stacks in which `transformers` holds experts, with what their parts are called in a model's files.
STACK_PARTS = {"gate_up_proj": (("gate_proj", "w1"), ("up_proj", "w3")), "down_proj": (("down_proj", "w2"),)}


def apply_lora(network: Network, lora: LoRA, stream: Stream) -> None:
    """Freeze the network's body, and add LoRA to the weights that `lora.targets` names."""
    if lora.first_block >= len(network.blocks):
        raise ConfigError("model.freeze leaves no block for model.lora to adapt.")
    targets = {name: each for name, each in find_targets(network).items() if each.block >= lora.first_block}
    chosen = set[str]()
    for word in [lora.targets] if isinstance(lora.targets, str) else lora.targets:
        matches = {name for name, target in targets.items() if is_named(word, name, target)}
        if not matches:
            choices = ", ".join(_list_choices(targets))
            raise ConfigError(
                f"model.lora.targets has {word}, which is no layer that LoRA can adapt in this model. "
                f"Choose from: {choices}."
            )
        chosen |= matches
    prefix = body_prefix(network)
    adapt(network, lora, {n.removeprefix(prefix): t for n, t in targets.items() if n in chosen}, stream)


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
            if stack.ndim == 3:
                yield f"{name}.{leaf}", target._replace(path=f"{target.path}.{leaf}", parameter=leaf)
    elif is_transposed(module) or (isinstance(module, nn.Linear) and not isinstance(module, OutputLayer)):
        yield name, target


def as_loaded(name: str) -> str:
    """Return what `transformers` calls a module or tensor that a model's files call `name`."""
    return name.replace(".block_sparse_moe.", ".mlp.")


def body_prefix(network: Network) -> str:
    """Return how the names in the body begin, in a `transformers` model that has a head."""
    if network.hf_model is not None:
        return f"{network.hf_model.base_model_prefix}."
    return find_export_family(network.architecture).body_prefix


def is_named(word: str, name: str, target: Target) -> bool:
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
    return [word for word in dict.fromkeys(words) if any(is_named(word, *each) for each in targets.items())]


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
