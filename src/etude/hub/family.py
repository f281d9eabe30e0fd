"""A family: one table from `transformers`' config fields and tensor names to ours, read both ways."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from etude.errors import ModelError
from etude.hub.limits import check_together, option_from
from etude.model.architecture import Architecture
from etude.model.layers import ACTIVATIONS

OWN_PREFIX = "etude_"  # of the model types that only Etude loads
_ALWAYS_ASSUMED: dict[str, Any] = {"pruned_heads": {}, "quantization_config": None, "is_causal": True}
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
    init: str | None = "classic"  # for a new model; None if the family only starts from a saved one
    quick_shape: tuple[int, int] = (3, 128)  # layers and width that train in minutes on a CPU
    shapes: Mapping[str, tuple[int, int]] = field(default_factory=lambda: _GPT2_SHAPES)  # layers, width

    def has(self, option: str) -> bool:
        """Whether their config can express our `option`."""
        return any(entry.ours == option for entry in self.fields)

    def architecture(self, **options: Any) -> Architecture:
        """A member of the family. What is absent or None takes the family's default."""
        values = {entry.ours: entry.default for entry in self.fields} | dict(self.fixed)
        values |= {name: value for name, value in options.items() if value is not None}
        derived = {
            "kv_heads": values["heads"],
            "head_dim": values["hidden"] // values["heads"],
            "ffn": 4 * values["hidden"],
        }
        given = {name: value for name, value in values.items() if value is not None}
        return Architecture(family=self.dense or self.name, **derived | given)

    def unsupported(self, config: Mapping[str, Any]) -> str | None:
        """A field that changes the mathematics in a way our transformer cannot follow."""
        for name, value in {**_ALWAYS_ASSUMED, **self.assumed}.items():
            if (found := _lookup(config, name)) not in (None, value):
                return f"{name}={found}"
        activation = self.read_config(config).activation
        return None if activation in ACTIVATIONS else f"the activation {activation}"

    def read_config(self, config: Mapping[str, Any]) -> Architecture:
        options = {}
        for entry in self.fields:
            name, value = entry.theirs, _lookup(config, entry.theirs)
            if value is None and name in self.older_fields:
                value = config.get(name := self.older_fields[name])
            options[entry.ours] = None if value is None else option_from(entry.ours, value, name)
        architecture = self.architecture(**options)
        check_together(architecture)
        return architecture

    def write_config(self, architecture: Architecture, kind: str) -> dict[str, Any]:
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

    def links(self, architecture: Architecture, kind: str) -> Iterator[Link]:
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
