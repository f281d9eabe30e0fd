"""`Family`: the mapping between Etude's transformer and one architecture of `transformers` (HF).

The same mapping serves import and export. Its keys are Etude's names, and its values are HF's.
An *option* is a field of `TransformerConfig`. A *kind* is what a network's head is for, such as `causal`.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from etude.config.settings import validate_stored
from etude.errors import ModelError
from etude.hf.families.converters import FULL, SLIDING, AlternatingWindows, Converter
from etude.hf.limits import check_consistent, validate_option
from etude.model.config import CLASSIFICATION, TransformerConfig
from etude.model.layers import ACTIVATIONS

Entry = TypeVar("Entry")
CUSTOM_PREFIX = "etude_"  # begins each model type that only Etude loads
# HF fields that say where a model was, or name files of it that an export does not have.
FOLDER_FIELDS = ("_name_or_path", "transformers_weights", "auto_map", "custom_pipelines")
# HF fields that say how a model was saved, or that follow from its other fields.
_DERIVED_FIELDS = ("transformers_version", "dtype", "torch_dtype", "etude_format", "layer_types")
_REQUIRED_OF_ALL: dict[str, Any] = {  # see `Family.required_values`
    "pruned_heads": {},
    "quantization_config": None,
    "per_layer_config": {},
    "token_classification_bias": True,
}
_GPT2_SHAPES = {"base": (12, 768), "medium": (24, 1024), "large": (36, 1280), "xl": (48, 1600)}


class Field(NamedTuple):
    """A field of an HF config."""

    name: str  # dotted, if it is nested
    default: Any = None  # what HF assumes when the field is absent


class DropoutField(NamedTuple):
    """A dropout probability in an HF config: the first of these fields that is set, or else the default."""

    names: tuple[str, ...] = ()
    default: float = 0.0

    def read(self, config: Mapping[str, Any]) -> float:
        """Return the probability that this config gives."""
        name = next((name for name in self.names if config.get(name) is not None), None)
        return self.default if name is None else validate_option("head_dropout", config[name], name)


@dataclass(frozen=True, kw_only=True)
class Family:
    """How one HF architecture is built from Etude's transformer, and what HF calls each part of it."""

    model_type: str  # as in config.json
    classes: Mapping[str, str]  # kind -> HF class. The first is the family's usual kind.
    # The kinds whose class HF has yet to write, so that only Etude loads it.
    missing_classes: tuple[str, ...] = ()

    # The config.
    fixed_options: Mapping[str, Any]  # option -> the value that it has in every model of the family
    fields: Mapping[str, Field]  # option -> the HF field that sets it
    converters: tuple[Converter, ...] = ()  # for the options that take more than a rename
    # HF field -> the only value that Etude implements. A model with another runs on the transformers backend.
    required_values: Mapping[str, Any] = field(default_factory=dict)
    legacy_fields: Mapping[str, str] = field(default_factory=dict)  # HF field -> its name in transformers 4
    aliases: Mapping[str, str] = field(default_factory=dict)  # another name -> the HF field that it overrides
    # Kind of task -> the dropout before the pooler and before the output layer, where HF's is unlike BERT's.
    head_dropouts: Mapping[str, tuple[DropoutField, DropoutField]] = field(default_factory=dict)

    # The weights. In a name, `{}` stands for a block's index, and `*` for an expert's: HF keeps apart the
    # experts that Etude stacks. Modules that map to the same HF module are fused there, in this order.
    # A module that a model does not have is skipped.
    body_prefix: str  # begins HF's name of each module in `body`, unless the model was saved without a head
    saved_prefixes: tuple[str, ...] = ()  # which files may have in its place
    body: Mapping[str, str]  # module of `Transformer` -> HF module
    heads: Mapping[str, Mapping[str, str]]  # kind -> module of the network -> HF module
    transposed: tuple[str, ...] = ()  # how the names end of HF modules whose weight is [inputs, outputs]
    towers: tuple[str, ...] = ()  # how the names begin of the parts for other modalities, which never run
    stretches_rotary: bool = True  # whether HF's class takes YaRN

    # Related families.
    dense_type: str | None = None  # of a mixture of experts: its model type without the experts
    variants: Mapping[str, str] = field(default_factory=dict)  # kind that it lacks -> model type that has it

    # Training from scratch. A shape is (layers, hidden size).
    init: str | None = "classic"  # the default `model.init`; None if it only starts from a saved model
    quick_shape: tuple[int, int] = (3, 128)  # the default, which trains in minutes on a CPU
    shapes: Mapping[str, tuple[int, int]] = field(default_factory=lambda: _GPT2_SHAPES)  # by `model.size`

    @property
    def headless_class(self) -> str:
        """The HF class without a head, which has the stem of its classifier's name."""
        return self.classes[CLASSIFICATION].removesuffix("ForSequenceClassification") + "Model"

    def has_option(self, option: str) -> bool:
        """Return whether the family's HF config has a field for this option."""
        return option in self.fields

    def make_architecture(self, **options: Any) -> TransformerConfig:
        """Return a member of the family. An option that is absent or None takes the family's default."""
        values = {option: entry.default for option, entry in self.fields.items()} | dict(self.fixed_options)
        values |= {name: value for name, value in options.items() if value is not None}
        derived = {
            "kv_heads": values["heads"],
            "head_dim": values["hidden"] // values["heads"],
            "ffn": 4 * values["hidden"],
        }
        given = {name: value for name, value in values.items() if value is not None}
        return TransformerConfig(family=self.dense_type or self.model_type, **derived | given)

    def read_config(self, config: Mapping[str, Any]) -> TransformerConfig:
        """Convert an HF config to Etude's, and check its values."""
        options = {}
        for option, (name, _) in self.fields.items():
            value = _get_field(config, name)
            if value is None and name in self.legacy_fields:
                name = self.legacy_fields[name]
                value = config.get(name)
            options[option] = None if value is None else validate_option(option, value, name)
        architecture = self.make_architecture(**options)
        for converter in self.converters:
            architecture = replace(architecture, **converter.read(config, architecture))
        check_consistent(architecture)
        return architecture

    def write_config(
        self, architecture: TransformerConfig, kind: str, base: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Convert Etude's config to HF's, for a network of this kind that started from the config `base`."""
        hf_class = self.classes.get(kind, self.headless_class)
        config: dict[str, Any] = {"model_type": self.model_type, "architectures": [hf_class]}
        values = dict(self.required_values)
        values |= {entry.name: getattr(architecture, option) for option, entry in self.fields.items()}
        values |= {legacy: values[name] for name, legacy in self.legacy_fields.items()}
        for name, value in values.items():
            section, _, key = name.rpartition(".")
            if value is not None:
                (config.setdefault(section, {}) if section else config)[key] = value
        for converter in self.converters:
            config |= converter.write(architecture)
        return self._passthrough_fields(base) | config

    def find_unsupported(self, config: Mapping[str, Any]) -> str | None:
        """Describe a field of an HF config that asks for mathematics that Etude's transformer lacks."""
        causal = {"is_causal": self.fixed_options.get("causal", True)}
        for name, required in {**_REQUIRED_OF_ALL, **causal, **self.required_values}.items():
            value = _get_field(config, name)
            if value not in (None, required):
                return f"{name}={value}"
        alternates = any(isinstance(converter, AlternatingWindows) for converter in self.converters)
        for layer_type in validate_stored(list[str], config.get("layer_types") or [], "layer_types"):
            if layer_type != FULL and not (alternates and layer_type == SLIDING):
                return f"layer_types with {layer_type}"
        for converter in self.converters:
            if unsupported := converter.find_unsupported(config):
                return unsupported
        architecture = self.read_config(config)
        activations = filter(None, (architecture.activation, architecture.head_activation))
        return next((f"the activation {name}" for name in activations if name not in ACTIVATIONS), None)

    def resolve_aliases(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """Return an HF config with the value of each alias moved to the field that it stands for."""
        plain = {name: value for name, value in config.items() if name not in self.aliases}
        return plain | {name: config[alias] for alias, name in self.aliases.items() if alias in config}

    def read_head_dropouts(self, config: Mapping[str, Any], kind: str) -> tuple[float, float] | None:
        """Return the two dropouts of HF's head for this kind of task, or None if they are as in BERT."""
        if kind not in self.head_dropouts:
            return None
        before_pooler, before_output = self.head_dropouts[kind]
        return before_pooler.read(config), before_output.read(config)

    def _passthrough_fields(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """Return the fields of a base model's config that Etude does not use, and that an export keeps."""
        mapped = [entry.name for entry in self.fields.values()]
        mapped += [*self.required_values, *self.legacy_fields.values(), *self.aliases]
        mapped += [name for converter in self.converters for name in converter.names]
        skipped = {*(name.partition(".")[0] for name in mapped), *FOLDER_FIELDS, *_DERIVED_FIELDS}
        return {name: value for name, value in config.items() if name not in skipped}

    def map_modules(self, layers: int, kind: str) -> Iterator[tuple[str, list[str]]]:
        """Yield the full name of each HF module, with those of the network's modules that make it up."""
        for hf_name, names in _group_fused(self.body).items():
            for layer in range(layers if "{}" in hf_name else 1):
                full_names = [f"transformer.{name.format(layer)}" for name in names]
                yield self.body_prefix + hf_name.format(layer), full_names
        yield from _group_fused(self.heads.get(kind, {})).items()

    def tied_tensor_names(self) -> list[str]:
        """Return HF's names, without `body_prefix`, of the token embedding and any output layer to tie."""
        heads = [self.heads[kind] for kind in ("causal", "masked", "infilling") if kind in self.heads]
        modules = [self.body["embeddings.tokens"], *(head["head"] for head in heads[:1])]
        return [f"{module}.weight" for module in modules]

    def without_prefix(self, tensor: str) -> str:
        """Return a saved tensor's name without the prefix of the body, however the file spells that."""
        prefixes = (
            prefix for prefix in (self.body_prefix, *self.saved_prefixes) if tensor.startswith(prefix)
        )
        return tensor.removeprefix(next(prefixes, ""))

    def is_in_a_tower(self, tensor: str) -> bool:
        """Return whether a saved tensor belongs to a part for another modality."""
        return tensor.removeprefix("model.").startswith(self.towers)

    def find_block_index(self, tensor: str) -> int | None:
        """Return the index of the block that an HF tensor belongs to, if it is in one."""
        stems = sorted({re.escape(name.partition("{}")[0]) for name in self.body.values() if "{}" in name})
        found = re.match(rf"(?:{'|'.join(stems)})(\d{{1,9}})\.", self.without_prefix(tensor))
        return int(found[1]) if found else None


def without(table: Mapping[str, Entry], *keys: str) -> dict[str, Entry]:
    """Return a family's `fields` or `body` without these keys, for a relative that lacks them."""
    return {key: entry for key, entry in table.items() if key not in keys}


def _group_fused(modules: Mapping[str, str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name, hf_name in modules.items():
        groups.setdefault(hf_name, []).append(name)
    return groups


def _get_field(config: Mapping[str, Any], name: str) -> Any:
    section, _, key = name.rpartition(".")
    values = (config.get(section) or {}) if section else config
    if not isinstance(values, Mapping):
        raise ModelError(f"{section} should be an object.")
    return values.get(key)
