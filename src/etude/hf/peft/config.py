"""An adapter's settings: `adapter_config.json`, read by `peft`'s rules, and those that Etude adds."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from etude.config.settings import validate_stored
from etude.errors import ModelError
from etude.hf.limits import MAX_DIMENSION
from etude.hf.text_section import text_section, with_text_section
from etude.utils.files import display_path, read_json

# Etude's file, with the fields of config.json that a run may change and `peft` has no place for: those of a
# task, and a section with those of the rotary positions.
OWN_FILE, POSITIONS, QUANTIZE = "etude_adapter.json", "positions", "quantize"
_Rank = Annotated[int, Field(ge=1, le=MAX_DIMENSION)]
_Alpha = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_Ids = list[Annotated[int, Field(ge=0)]]
_Names = str | list[str] | None  # a string is a regular expression
# Fields that change nothing in a saved adapter, or only beside one that is refused. The tensors show which
# biases were trained, and a layer's class whether it is transposed.
_IMMATERIAL = (
    *("peft_version", "inference_mode", "runtime_config", "bias", "fan_in_fan_out"),
    *("megatron_core", "qalora_group_size", "eva_config"),
)
# Other ways to initialise, such as PiSSA and LoftQ, change the base model's weights too.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")
_OLDER_ROTARY_FIELDS = ("rope_theta", "rope_scaling", "rope_local_base_freq")
_ALLOWED: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "init_lora_weights": (None, *_PLAIN_INITS),
}


@dataclass(frozen=True)
class PeftConfig:
    """The fields of `peft`'s `LoraConfig` that Etude implements, with its defaults."""

    base_model_name_or_path: str | None = None
    revision: str | None = None  # of the base, on the hub
    task_type: (
        Literal["CAUSAL_LM", "SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS", "SEQ_2_SEQ_LM", "FEATURE_EXTRACTION"]
        | None
    ) = None
    auto_mapping: dict[str, Any] | None = None  # names the model's class, where there is no `task_type`
    r: _Rank = 8
    lora_alpha: _Alpha = 8.0
    lora_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    use_rslora: bool = False
    rank_pattern: dict[str, _Rank] | None = None
    alpha_pattern: dict[str, _Alpha] | None = None
    target_modules: _Names = None
    exclude_modules: _Names = None
    target_parameters: list[str] | None = None
    layers_to_transform: int | list[int] | None = None
    layers_pattern: _Names = None
    modules_to_save: list[str] | None = None
    trainable_token_indices: _Ids | dict[str, _Ids] | None = None
    ensure_weight_tying: bool = False

    @classmethod
    def read(cls, path: Path) -> "PeftConfig":
        """Read the file, and refuse it if it turns on anything else."""
        given, where = read_json(path, ModelError), display_path(path)
        known = {*(each.name for each in fields(cls)), *_IMMATERIAL}
        for name, value in ({"peft_type": None} | given).items():
            if value not in _ALLOWED[name] if name in _ALLOWED else value and name not in known:
                raise ModelError(
                    f"{where} has {name}={value}, which Etude does not implement. Merge the adapter into "
                    "its base with peft, and use that model."
                )
        config: PeftConfig = validate_stored(cls, given, where)
        patterns = [each for each in (config.target_modules, config.exclude_modules) if isinstance(each, str)]
        for pattern in (*patterns, *(config.rank_pattern or ()), *(config.alpha_pattern or ())):
            try:
                re.compile(f"({pattern})")
            except re.error as error:
                raise ModelError(f"{where}: {pattern} is not a regular expression: {error.msg}.") from None
        return config

    def adapts_module(self, module: str) -> bool:
        """Return whether `target_modules`, with the fields that narrow it, chooses this module."""
        if _matches(self.exclude_modules, module) or self.copies(module):
            return False
        if isinstance(self.target_modules, str):
            return self.target_modules == "all-linear" or _matches(self.target_modules, module)
        return module in (self.target_modules or ()) or (
            _matches(self.target_modules, module) and self._is_in_a_chosen_block(module)
        )

    def adapts_parameter(self, parameter: str) -> bool:
        """Return whether `target_parameters` chooses this parameter."""
        return _matches(self.target_parameters, parameter)

    def copies(self, name: str) -> bool:
        """Return whether a module or tensor is among `modules_to_save`, which replace the base's own."""
        return any(f".{each}." in f".{name}." for each in self.modules_to_save or ())

    def rank_and_alpha(self, name: str) -> tuple[int, float]:
        """Return those of an adapted module or parameter."""
        return _look_up(self.rank_pattern, name, self.r), _look_up(self.alpha_pattern, name, self.lora_alpha)

    def token_ids(self, module: str) -> list[int]:
        """Return the tokens whose rows the adapter has for this module, in the order of those rows."""
        indices = self.trainable_token_indices or []
        if isinstance(indices, list):
            return indices
        return next((ids for name, ids in indices.items() if _matches([name], module)), [])

    def _is_in_a_chosen_block(self, module: str) -> bool:
        chosen, lists = self.layers_to_transform, self.layers_pattern
        if chosen is None or chosen == []:
            return True
        lists, parts = [lists] if lists and isinstance(lists, str) else lists, module.split(".")
        places = pairwise(parts)
        indices = [int(part) for owner, part in places if part.isdecimal() and (not lists or owner in lists)]
        return bool(indices) and indices[0] in ([chosen] if isinstance(chosen, int) else chosen)


def read_positions(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of a model's config that a longer context changes, if its positions are rotary."""
    text = text_section(config)
    names = ("max_position_embeddings", "rope_parameters") if text.get("rope_parameters") else ()
    return {name: text[name] for name in names if name in text}


def with_positions(config: Mapping[str, Any], positions: Mapping[str, Any]) -> dict[str, Any]:
    """Return a model's config with those fields, and without the older ones that they stand for."""
    kept = {name: value for name, value in text_section(config).items() if name not in _OLDER_ROTARY_FIELDS}
    return with_text_section(config, kept | dict(positions))


def _matches(names: str | Iterable[str] | None, name: str) -> bool:
    if isinstance(names, str):
        return bool(re.fullmatch(names, name))
    return any(f".{name}".endswith(f".{each}") for each in names or ())


def _look_up(patterns: Mapping[str, Any] | None, name: str, default: Any) -> Any:
    found = (value for key, value in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({key})", name))
    return next(found, default)
