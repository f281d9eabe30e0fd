"""The parts of an HF config that take more than a rename: rotary positions, and which layers have windows.

Each has several spellings, from different versions of `transformers`. They are read as it reads them today,
and written in both the new way and the old, since serving engines still read the old.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Annotated, Any, Literal, get_args

from pydantic import Field

from etude.config.settings import validate_stored
from etude.errors import ModelError
from etude.hf.limits import MAX_LAYERS, MAX_POSITIONS, POSITIVE, int_between
from etude.model.config import TransformerConfig
from etude.model.rotary import RopeType, Rotary

FULL, SLIDING = "full_attention", "sliding_attention"
_ORIGINAL, _PARTIAL = "original_max_position_embeddings", "partial_rotary_factor"
_LENGTH, _PERIOD = int_between(1, MAX_POSITIONS), int_between(1, MAX_LAYERS)
_ROTARY_TYPES: dict[str, Any] = {field.name: POSITIVE for field in fields(Rotary)} | {
    "rope_theta": Annotated[POSITIVE, Field(gt=1)],
    "rope_type": RopeType,
    _PARTIAL: Annotated[float, Field(gt=0, le=1)],
    _ORIGINAL: int_between(2, MAX_POSITIONS),
    "truncate": bool,
    **dict.fromkeys(("short_factor", "long_factor"), tuple[POSITIVE, ...]),
}
_NEEDED_BY_TYPE = {
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor",),
    "longrope": ("short_factor", "long_factor"),
}


class Converter(ABC):
    """Converts some fields of an HF config to options of `TransformerConfig`, and back."""

    @property
    @abstractmethod
    def names(self) -> tuple[str, ...]:
        """The HF fields that an export must not copy from its base, since `write` decides them."""

    @abstractmethod
    def read(self, config: Mapping[str, Any], architecture: TransformerConfig) -> dict[str, Any]:
        """Return the options that the config sets. `architecture` already has the plain ones."""

    @abstractmethod
    def write(self, architecture: TransformerConfig) -> dict[str, Any]:
        """Return the HF fields for this architecture."""

    def find_unsupported(self, config: Mapping[str, Any]) -> str | None:
        """Describe what its fields ask for that Etude's transformer lacks, if anything."""
        return None


@dataclass(frozen=True)
class RotaryFields(Converter):
    """One set of rotary positions for all the layers."""

    default_theta: float = 10000.0

    @property
    def names(self) -> tuple[str, ...]:
        return "rope_parameters", "rope_scaling", "rope_theta", _ORIGINAL

    def read(self, config: Mapping[str, Any], architecture: TransformerConfig) -> dict[str, Any]:
        return {"rotary": read_rotary(self._gather(config), architecture.max_positions)}

    def write(self, architecture: TransformerConfig) -> dict[str, Any]:
        rotary = architecture.rotary
        return {"rope_parameters": write_rotary(rotary), "rope_theta": rotary.rope_theta} | _old_scaling(
            rotary
        )

    def find_unsupported(self, config: Mapping[str, Any]) -> str | None:
        return _find_unsupported(self._gather(config))

    def _gather(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """Collect the parameters from wherever this config has them."""
        outer = {"rope_theta": self.default_theta} | _pick(config, "rope_theta", _PARTIAL)
        inner = _section(config, "rope_scaling") or _section(config, "rope_parameters")
        return _with_type(outer | inner | _pick(config, _ORIGINAL))


@dataclass(frozen=True)
class LongRopeFields(RotaryFields):
    """Phi-3's rotary positions, which may turn only part of each head, and stretch only by LongRoPE."""

    @property
    def names(self) -> tuple[str, ...]:
        return "rope_parameters", "rope_scaling", "rope_theta", _PARTIAL

    def write(self, architecture: TransformerConfig) -> dict[str, Any]:
        written = super().write(architecture)
        written |= _pick(written["rope_parameters"], _ORIGINAL, _PARTIAL)
        if old := written.get("rope_scaling"):  # the old Phi-3 takes no other keys
            kept = _pick(old, "short_factor", "long_factor", "factor", "attention_factor")
            written["rope_scaling"] = {"type": "longrope"} | kept
        return written

    def find_unsupported(self, config: Mapping[str, Any]) -> str | None:
        rope_type = self._gather(config)["rope_type"]
        return None if rope_type in ("default", "longrope") else f"rope_type={rope_type}"

    def _gather(self, config: Mapping[str, Any]) -> dict[str, Any]:
        parameters = super()._gather({_ORIGINAL: 4096, **config})
        if parameters["rope_type"] in ("su", "yarn"):  # its earlier names
            parameters["rope_type"] = "longrope"
        return parameters


@dataclass(frozen=True)
class RotaryFieldsByLayer(Converter):
    """One set of rotary positions for the layers with a window, and another for the rest."""

    default_thetas: tuple[float, float]  # of the full layers, and of the windowed ones
    old_thetas: tuple[str, ...]  # their fields in transformers 4, if each has one
    old_scaling_is_for_both: bool = False

    @property
    def names(self) -> tuple[str, ...]:
        return "rope_parameters", "rope_scaling", *self.old_thetas

    def read(self, config: Mapping[str, Any], architecture: TransformerConfig) -> dict[str, Any]:
        # `transformers` ignores `truncate` within a type of layer.
        both = (own | {"truncate": None} for own in self._gather(config))
        full, sliding = (read_rotary(own, architecture.max_positions) for own in both)
        return {"rotary": full, "window_rotary": sliding}

    def write(self, architecture: TransformerConfig) -> dict[str, Any]:
        full, sliding = architecture.rotary, architecture.window_rotary or architecture.rotary
        written: dict[str, Any] = dict(
            zip(self.old_thetas, (full.rope_theta, sliding.rope_theta), strict=False)
        )
        if not self.old_scaling_is_for_both or _old_scaling(full) == _old_scaling(sliding):
            written |= _old_scaling(full)
        return written | {"rope_parameters": {FULL: write_rotary(full), SLIDING: write_rotary(sliding)}}

    def find_unsupported(self, config: Mapping[str, Any]) -> str | None:
        return next(filter(None, map(_find_unsupported, self._gather(config))), None)

    def _gather(self, config: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Collect the parameters of the full layers and of the windowed ones."""
        by_type, old, both = _section(config, "rope_parameters"), _section(config, "rope_scaling"), []
        for index, layer_type in enumerate((FULL, SLIDING)):
            thetas = _pick(config, *self.old_thetas[index : index + 1]).values()
            own = {"rope_theta": next(iter(thetas), self.default_thetas[index])} | _pick(config, _PARTIAL)
            own |= _section(by_type, layer_type) or {"rope_type": "default"}
            both.append(_with_type(own | (old if layer_type == FULL or self.old_scaling_is_for_both else {})))
        return both


def read_rotary(parameters: Mapping[str, Any], max_positions: int) -> Rotary:
    """Check and convert `rope_parameters`, of a type that Etude has."""
    rope_type = parameters["rope_type"]
    if rope_type == "default":
        parameters = _pick(parameters, "rope_theta", _PARTIAL)
    elif rope_type != "linear":
        parameters = {_ORIGINAL: max_positions, **parameters}
    values = {
        name: validate_stored(_ROTARY_TYPES[name], value, name)
        for name, value in _pick(parameters, *_ROTARY_TYPES).items()
    }
    for name in _NEEDED_BY_TYPE.get(rope_type, ()):
        if name not in values:
            raise ModelError(f"Rotary positions of the type {rope_type} need a {name}.")
    if rope_type == "llama3" and values["high_freq_factor"] <= values["low_freq_factor"]:
        raise ModelError("high_freq_factor should be above low_freq_factor.")
    return Rotary(**values)


def write_rotary(rotary: Rotary) -> dict[str, Any]:
    """Return the `rope_parameters` of these positions."""
    values = _pick(asdict(rotary), *_ROTARY_TYPES)
    return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}


def _old_scaling(rotary: Rotary) -> dict[str, Any]:
    scaling = write_rotary(replace(rotary, partial_rotary_factor=None))
    del scaling["rope_theta"]
    return {} if rotary.rope_type == "default" else {"rope_scaling": scaling}


def _find_unsupported(parameters: Mapping[str, Any]) -> str | None:
    if parameters["rope_type"] not in get_args(RopeType):
        return f"rope_type={parameters['rope_type']}"
    for name, usual in {_PARTIAL: 1, "mscale_all_dim": 0, FULL: None}.items():
        if parameters.get(name, usual) != usual:
            return f"{name}={parameters[name]}"
    return None


def _with_type(parameters: dict[str, Any]) -> dict[str, Any]:
    return {"rope_type": parameters.get("type", "default")} | parameters


def _section(config: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Return the fields of a nested object that are not null."""
    section = validate_stored(dict[str, Any], config.get(name) or {}, name)
    return _pick(section, *section)


def _pick(config: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: config[name] for name in names if config.get(name) is not None}


@dataclass(frozen=True)
class UniformWindow(Converter):
    """One sliding window for every layer. A null field means none, and an absent one the default."""

    default: int | None

    @property
    def names(self) -> tuple[str, ...]:
        return ("sliding_window",)

    def read(self, config: Mapping[str, Any], architecture: TransformerConfig) -> dict[str, Any]:
        window = validate_stored(_LENGTH | None, config.get("sliding_window", self.default), "sliding_window")
        return {"window": window, "windowed_layers": tuple(range(architecture.layers if window else 0))}

    def write(self, architecture: TransformerConfig) -> dict[str, Any]:
        return {"sliding_window": architecture.window}

    def find_unsupported(self, config: Mapping[str, Any]) -> str | None:
        return "layer_types" if config.get("layer_types") else None  # which makes a Mistral another model


@dataclass(frozen=True)
class AlternatingWindows(Converter):
    """A window in the layers that `layer_types` names, or else in all but the last of every `period`."""

    period: int
    period_field: str | None = None  # which overrides it

    @property
    def names(self) -> tuple[str, ...]:
        return "layer_types", "sliding_window"

    def read(self, config: Mapping[str, Any], architecture: TransformerConfig) -> dict[str, Any]:
        layers, name = range(architecture.layers), self.period_field or ""
        if types := config.get("layer_types"):
            types = _one_for_each_layer(Literal[FULL, SLIDING], types, "layer_types", len(layers))
            windowed = (layer for layer in layers if types[layer] == SLIDING)
        else:
            period = validate_stored(_PERIOD, config.get(name, self.period), name)
            windowed = (layer for layer in layers if not self._is_full(layer, period))
        return {"window": self._read_window(config), "windowed_layers": tuple(windowed)}

    def write(self, architecture: TransformerConfig) -> dict[str, Any]:
        assert architecture.window
        types = [SLIDING if architecture.window_of(layer) else FULL for layer in range(architecture.layers)]
        return {"layer_types": types} | self._write_window(architecture.window)

    def _is_full(self, layer: int, period: int) -> bool:
        return (layer + 1) % period == 0

    def _read_window(self, config: Mapping[str, Any]) -> int:
        return validate_stored(_LENGTH, config.get("sliding_window") or 4096, "sliding_window")

    def _write_window(self, window: int) -> dict[str, Any]:
        return {"sliding_window": window}


@dataclass(frozen=True)
class TwoSidedWindows(AlternatingWindows):
    """ModernBERT's windows, in all but the first of every `period` layers.

    Its `local_attention` counts the tokens on both sides, but not the token itself.
    """

    @property
    def names(self) -> tuple[str, ...]:
        return *super().names, "local_attention"

    def find_unsupported(self, config: Mapping[str, Any]) -> str | None:
        return "sliding_window" if config.get("sliding_window") else None

    def _is_full(self, layer: int, period: int) -> bool:
        return layer % period == 0

    def _read_window(self, config: Mapping[str, Any]) -> int:
        return validate_stored(_LENGTH, config.get("local_attention", 128), "local_attention") // 2 + 1

    def _write_window(self, window: int) -> dict[str, Any]:
        return {"local_attention": max(1, 2 * (window - 1))}


class UnrotatedLayers(Converter):
    """SmolLM3's layers without rotary positions. Despite its name, `no_rope_layers` has a 0 for those."""

    @property
    def names(self) -> tuple[str, ...]:
        return ("no_rope_layers",)

    def read(self, config: Mapping[str, Any], architecture: TransformerConfig) -> dict[str, Any]:
        layers, name = architecture.layers, "no_rope_layer_interval"
        if flags := config.get("no_rope_layers"):
            flags = _one_for_each_layer(int, flags, "no_rope_layers", layers)
            return {"unrotated_layers": tuple(layer for layer in range(layers) if not flags[layer])}
        period = validate_stored(_PERIOD, config.get(name, 4), name)
        return {"unrotated_layers": tuple(range(period - 1, layers, period))}

    def write(self, architecture: TransformerConfig) -> dict[str, Any]:
        layers = range(architecture.layers)
        return {"no_rope_layers": [int(layer not in architecture.unrotated_layers) for layer in layers]}


def _one_for_each_layer(kind: Any, values: Any, name: str, layers: int) -> list[Any]:
    values = validate_stored(list[kind], values, name)
    if len(values) < layers:
        raise ModelError(
            f"{name} should have an entry for each of the {layers} layers, but has {len(values)}."
        )
    return values
