"""A family: one table from `transformers`' config fields and tensor names to ours, read both ways."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from etude.config.stored import validate_stored
from etude.errors import ModelError
from etude.hf.limits import check_consistent, validate_option
from etude.model.config import TransformerConfig
from etude.model.layers import ACTIVATIONS

CUSTOM_PREFIX = "etude_"  # of the model types that only Etude loads
_ALWAYS_ASSUMED: dict[str, Any] = {
    "pruned_heads": {},
    "quantization_config": None,
    "per_layer_config": {},
    "partial_rotary_factor": 1,
    "rope_parameters.partial_rotary_factor": 1,
    "rope_parameters.type": "default",  # an older name for `rope_type`
    "rope_parameters.full_attention": None,  # settings by the layer's type
    "token_classification_bias": True,
}
# Fields that name where a model was, or files of it that an export does not have.
OF_THE_FOLDER = ("_name_or_path", "transformers_weights", "auto_map", "custom_pipelines")
# These say how it was saved, or follow from the other fields.
_NOT_HANDED_DOWN = (
    *OF_THE_FOLDER,
    "transformers_version",
    "dtype",
    "torch_dtype",
    "etude_format",
    "layer_types",
)
_GPT2_SHAPES = {"base": (12, 768), "medium": (24, 1024), "large": (36, 1280), "xl": (48, 1600)}


class Field(NamedTuple):
    ours: str
    theirs: str  # dotted, if nested
    default: Any = None  # what `transformers` assumes when the field is absent


class Link(NamedTuple):
    """One of their modules and ours, several where they fuse them.

    `{}` stands for the layer. A `*` stands for each expert, where they keep apart what we stack.
    """

    theirs: str
    ours: tuple[str, ...]
    transposed: bool = False


class Rate(NamedTuple):
    """A dropout rate: the first of these fields that a config sets, or else the default."""

    fields: tuple[str, ...] = ()
    default: float = 0.0


def link(theirs: str, *ours: str, transposed: bool = False) -> Link:
    return Link(theirs, ours, transposed)


@dataclass(frozen=True, kw_only=True)
class Family:
    name: str  # their `model_type`
    classes: Mapping[str, str]  # by kind of network
    fixed: Mapping[str, Any]  # our options that all of its members share
    fields: tuple[Field, ...]
    assumed: Mapping[str, Any]  # their fields for which our transformer has only this value
    prefix: str  # of their body's tensors; a bare body is saved without it
    body: tuple[Link, ...]
    heads: Mapping[str, tuple[Link, ...]]  # by kind of network
    bare: str | None = None  # its class without a head, if one can be saved
    dense: str | None = None  # for a mixture of experts: the family that it is without them
    variants: Mapping[str, str] = field(default_factory=dict)  # its relative, for each kind that it lacks
    older_fields: Mapping[str, str] = field(default_factory=dict)  # as transformers 4 spells them
    aliases: Mapping[str, str] = field(default_factory=dict)  # other names, which win over the field's own
    # By kind of task: a field for each of the `head_dropouts`, where their class is unlike BERT's.
    head_dropouts: Mapping[str, tuple[Rate, Rate]] = field(default_factory=dict)
    init: str | None = "classic"  # for a new model; None if the family only starts from a saved one
    quick_shape: tuple[int, int] = (3, 128)  # layers and width that train in minutes on a CPU
    shapes: Mapping[str, tuple[int, int]] = field(default_factory=lambda: _GPT2_SHAPES)  # layers, width

    def has_option(self, option: str) -> bool:
        """Whether their config can express our `option`."""
        return any(entry.ours == option for entry in self.fields)

    def architecture(self, **options: Any) -> TransformerConfig:
        """A member of the family. What is absent or None takes the family's default."""
        values = {entry.ours: entry.default for entry in self.fields} | dict(self.fixed)
        values |= {name: value for name, value in options.items() if value is not None}
        derived = {
            "kv_heads": values["heads"],
            "head_dim": values["hidden"] // values["heads"],
            "ffn": 4 * values["hidden"],
        }
        given = {name: value for name, value in values.items() if value is not None}
        return TransformerConfig(family=self.dense or self.name, **derived | given)

    def unsupported(self, config: Mapping[str, Any]) -> str | None:
        """A field that changes the mathematics in a way our transformer cannot follow."""
        causal = {"is_causal": self.fixed.get("causal", True)}
        for name, value in {**_ALWAYS_ASSUMED, **causal, **self.assumed}.items():
            if (found := _lookup(config, name)) not in (None, value):
                return f"{name}={found}"
        for kind in validate_stored(list[str], config.get("layer_types") or [], "layer_types"):
            if kind != "full_attention":
                return f"layer_types with {kind}"
        activation = self.read_config(config).activation
        return None if activation in ACTIVATIONS else f"the activation {activation}"

    def read_config(self, config: Mapping[str, Any]) -> TransformerConfig:
        options = {}
        for entry in self.fields:
            name, value = entry.theirs, _lookup(config, entry.theirs)
            if value is None and name in self.older_fields:
                value = config.get(name := self.older_fields[name])
            options[entry.ours] = None if value is None else validate_option(entry.ours, value, name)
        architecture = self.architecture(**options)
        check_consistent(architecture)
        return architecture

    def without_aliases(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """With each value under the name that this table reads."""
        plain = {name: value for name, value in config.items() if name not in self.aliases}
        return plain | {name: config[alias] for alias, name in self.aliases.items() if alias in config}

    def task_dropouts(self, config: Mapping[str, Any], kind: str) -> tuple[float, float] | None:
        """Those of their class for this kind of task, unless they are the architecture's usual ones."""

        def read(rate: Rate) -> float:
            name = next((name for name in rate.fields if config.get(name) is not None), None)
            return rate.default if name is None else validate_option("head_dropout", config[name], name)

        rates = self.head_dropouts.get(kind)
        return (read(rates[0]), read(rates[1])) if rates else None

    def unmodelled(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """The fields of a base model's config that `write_config` has no say in, and an export keeps."""
        own = [*(entry.theirs for entry in self.fields), *self.assumed, *self.older_fields.values()]
        skipped = {*(name.partition(".")[0] for name in own), *self.aliases, *_NOT_HANDED_DOWN}
        return {name: value for name, value in config.items() if name not in skipped}

    def tied_names(self) -> list[str]:
        """Their token table and the output layer that may be tied to it, without the body's prefix."""
        table = [theirs for theirs, ours, _ in self.body if ours == ("embeddings.tokens",)]
        heads = [self.heads[kind] for kind in ("causal", "masked", "infilling") if kind in self.heads]
        return [f"{name}.weight" for name in (*table, *(links[-1].theirs for links in heads[:1]))]

    def write_config(self, architecture: TransformerConfig, kind: str) -> dict[str, Any]:
        config: dict[str, Any] = {
            "model_type": self.name,
            "architectures": [self.classes.get(kind, self.bare)],
        }
        values = dict(self.assumed) | {
            entry.theirs: getattr(architecture, entry.ours) for entry in self.fields
        }
        values |= {older: values[name] for name, older in self.older_fields.items()}
        for name, value in values.items():
            section, _, key = name.rpartition(".")
            if value is not None:
                (config.setdefault(section, {}) if section else config)[key] = value
        return config

    def links(self, architecture: TransformerConfig, kind: str) -> Iterator[Link]:
        """Every module of a network, under its full names."""
        for theirs, ours, transposed in self.body:
            for layer in range(architecture.layers if "{}" in theirs else 1):
                names = tuple(f"transformer.{name.format(layer)}" for name in ours)
                yield Link(self.prefix + theirs.format(layer), names, transposed)
        yield from self.heads.get(kind, ())

    def layer_of(self, tensor: str) -> int | None:
        """The block that one of their tensors belongs to."""
        stems = {re.escape(theirs.partition("{}")[0]) for theirs, _, _ in self.body if "{}" in theirs}
        found = re.match(rf"(?:{'|'.join(sorted(stems))})(\d{{1,9}})\.", tensor.removeprefix(self.prefix))
        return int(found[1]) if found else None


def _lookup(config: Mapping[str, Any], name: str) -> Any:
    section, _, key = name.rpartition(".")
    values = (config.get(section) or {}) if section else config
    if not isinstance(values, Mapping):
        raise ModelError(f"{section} should be an object.")
    return values.get(key)
