"""Settings: a config as a flat mapping from dotted keys to values, the form for merging and comparing.

This module validates settings, applies those of a phase, and reads and upgrades what an earlier run stored.
"""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from difflib import get_close_matches
from functools import cache
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, Field, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from etude.config.fields import Count, Fraction, Free, NonNegative, Section
from etude.config.other_trainers import advise_on
from etude.config.schema import BACKEND_FAMILY, Config, ResolvedConfig
from etude.errors import ConfigError, InputError, ModelError, suggest
from etude.utils.urls import is_url, strip_all_credentials

Settings = dict[str, Any]
SectionT = TypeVar("SectionT", bound=Section)
ConfigT = TypeVar("ConfigT", bound=Config)

_PHASE_LENGTH_KEYS = ("train.steps", "train.epochs", "train.tokens")
LENGTH_KEYS = (*_PHASE_LENGTH_KEYS, "train.cooldown")
DATA_KEYS = ("data.train", "data.valid", "data.test")
_MAIN_KEYS = {"model": "model.pretrained", "tokenizer": "tokenizer.pretrained", "data": "data.train"}
_ONLY_LOCAL = {
    "out": "To keep the run there as well, use checkpoint.mirror.",
    "data.cache": "Data from a URL is fetched into it.",
    "train.branch_from": "The command of a mirrored run brings it to this machine.",
}
_PHASE_KEYS = ("data.seq_len", "data.weights", "data.restart", "train.batch_size", "optim.", "objective.")
MAX_PHASES = 256
StoredInt = Annotated[int, Field(ge=0, lt=2**63)]
_QUOTED_CHARACTERS = 60
_type_adapter = cache(TypeAdapter)
# What a run of format 1 did, where the default of the key says otherwise.
_FORMAT_1: Settings = {"data.segment_columns": [], "data.special_tokens": "text"}
_SEPARATE_PHASES: Settings = {"optim.restart": True, "data.restart": True}  # as all were before those keys
_RENAMED_VALUES = [("model.family", "adapter", BACKEND_FAMILY)]  # the key, its old value and its new one
PRETRAINING = "etude_pretraining"  # the field of a model's config.json that holds a `Pretraining`


def list_fields(section: type[BaseModel], prefix: str = "") -> list[tuple[str, FieldInfo]]:
    """Return the dotted key and the field of each value in a section, and in the sections within it."""
    fields = []
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            fields += list_fields(type(field.default), f"{prefix}{name}.")
        else:
            fields.append((prefix + name, field))
    return fields


FIELDS = dict(list_fields(Config))
FREE_KEYS = frozenset(key for key, field in FIELDS.items() if Free in field.metadata)
_SECTIONS = frozenset(key.rpartition(".")[0] for key in FIELDS if "." in key)


def flatten(tree: Mapping[Any, Any], prefix: str = "") -> Settings:
    """Turn nested sections into dotted keys. A key whose own value is a mapping keeps it.

    A value in place of a section is that of its main key, so `model="name"` means `model.pretrained`.
    """
    flat: Settings = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and key not in FIELDS and not key.startswith("objective."):
            flat |= flatten(value, key + ".")
        elif not (key in _SECTIONS and value is None):  # a heading with nothing under it
            flat[_MAIN_KEYS.get(key, key)] = value
    return flat


def nest(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Turn dotted keys into nested sections."""
    tree: dict[str, Any] = {}
    for key, value in settings.items():
        *sections, name = key.split(".")
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {})
        branch[name] = value
    return tree


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> Settings:
    """Return `changes` over `base`. A new length replaces the old one, whatever the unit of either."""
    if any(changes.get(key) is not None for key in LENGTH_KEYS):
        base = {key: value for key, value in base.items() if key not in LENGTH_KEYS}
    return {**base, **changes}


def to_settings(config: Config) -> Settings:
    """Return every key of a config with its JSON value, and data sources in their shortest form."""
    settings = flatten(config.model_dump(mode="json"))
    for key in DATA_KEYS:
        if isinstance(settings[key], list):
            settings[key] = _shortest_form(settings[key])
    return settings


def build_config(settings: Mapping[str, Any]) -> Config:
    """Validate settings as a `Config`, all but the objective's options, which `build_options` checks."""
    return _build(Config, settings)


def as_resolved(config: Config) -> ResolvedConfig:
    """Return a config that has all of its derived keys, such as a stored one, as a `ResolvedConfig`."""
    return _build(ResolvedConfig, to_settings(config))


def _build(kind: type[ConfigT], settings: Mapping[str, Any]) -> ConfigT:
    for key in settings:
        if key not in FIELDS and not (key.startswith("objective.") and key.count(".") == 1):
            raise _unknown_key(key, FIELDS)
    lengths = [key for key in LENGTH_KEYS if settings.get(key) is not None]
    if len(lengths) > 1:
        raise ConfigError(f"{' and '.join(lengths)} each set the length of the run. Give only one.")
    # The objective's keys have no types yet, and a run's result would not survive as itself.
    settings = {key: os.fspath(v) if isinstance(v, os.PathLike) else v for key, v in settings.items()}
    settings = strip_all_credentials(settings)
    for key, remedy in _ONLY_LOCAL.items():
        if is_url(settings.get(key)):
            raise ConfigError(f"{key}={settings[key]}: should be a folder on this machine. {remedy}")
    return _validate(kind, nest(settings), "", settings)


def build_options(options: type[SectionT], config: Config) -> SectionT:
    """Validate the `objective` section against that objective's `Options` class."""
    values = config.objective.model_dump()
    for name in values:
        if name not in options.model_fields:
            raise _unknown_key(f"objective.{name}", FIELDS | dict(list_fields(options, "objective.")))
    return _validate(options, values, "objective.", flatten(values, "objective."))


def build_section(section: type[SectionT], values: Mapping[str, Any], prefix: str) -> SectionT:
    """Validate options that are not keys of the config, such as a callback's."""
    for name in values:
        if name not in section.model_fields:
            hint = suggest(name, section.model_fields) if section.model_fields else "It has none."
            raise ConfigError(f"{prefix}{name} is not an option. {hint}")
    return _validate(section, values, prefix, {prefix + name: value for name, value in values.items()})


def parse_encoding(name: str | None) -> str | None:
    """Validate and normalize the name of an encoding, as `data.encoding` does."""
    return build_config({"data.encoding": name}).data.encoding


def with_settings(config: ConfigT, changes: Mapping[str, Any]) -> ConfigT:
    """Return a validated copy of a config with some keys changed."""
    return _build(type(config), merge(to_settings(config), changes))


def _validate(section: type[SectionT], tree: Any, prefix: str, settings: Mapping[str, Any]) -> SectionT:
    try:
        return section.model_validate(tree)
    except ValidationError as error:
        reasons: dict[str, list[str]] = {}
        for problem in error.errors():
            place = prefix + ".".join(str(part) for part in problem["loc"])
            key = next((key for key in settings if f"{place}.".startswith(f"{key}.")), place)
            reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
            if key in DATA_KEYS and isinstance(problem["loc"][-1], str) and place != key:
                if problem["loc"][-1] == "float":  # the other half of the union
                    continue
                reason = f"{problem['loc'][-1]}: {reason}"
            reasons.setdefault(key, []).append(reason)
        lines = [f"{key}={settings.get(key)}: {', or '.join(why)}." for key, why in reasons.items()]
        raise ConfigError("\n".join(lines)) from None


def _unknown_key(key: str, valid: Mapping[str, FieldInfo]) -> ConfigError:
    if key in _SECTIONS:
        inside = ", ".join(name for name in valid if name.startswith(f"{key}."))
        return ConfigError(f"{key} is a section. Set one of its keys: {inside}.")
    leaf = key.rpartition(".")[2]
    misplaced = [name for name in valid if name.rpartition(".")[2] == leaf]
    if not (misplaced and "." in key) and (advice := advise_on(leaf)):
        return ConfigError(f"Unknown key {key}. {advice}")
    misplaced = misplaced or [name for name in valid if "_" in leaf and leaf in name]
    nearest = get_close_matches(key, misplaced or valid, n=1, cutoff=0)[0]
    return ConfigError(f"Unknown key {key}. Did you mean {nearest}? `etude recipes RECIPE` lists every key.")


def _shortest_form(sources: list[dict[str, Any]]) -> Any:
    given = [{name: value for name, value in source.items() if value is not None} for source in sources]
    entries = [source["path"] if len(source) == 1 else source for source in given]
    return entries[0] if len(entries) == 1 and isinstance(entries[0], str) else entries


def may_vary_by_phase(key: str) -> bool:
    """Return whether an entry of `phases` may set this key."""
    return key in _PHASE_LENGTH_KEYS or (key.startswith(_PHASE_KEYS) and not key.endswith(".name"))


def phase_configs(config: ConfigT) -> list[ConfigT]:
    """Return the config of each phase. A run without `phases` has one."""
    return [phase_config(config, index) for index in range(len(config.phases or ()) or 1)]


def phase_config(config: ConfigT, index: int) -> ConfigT:
    """Return the run's config with the keys of one phase applied, and its `share` turned into a length.

    A branch without phases still has an index, which orders its data.
    """
    if not config.phases:
        return config
    if len(config.phases) > MAX_PHASES:
        raise ConfigError(f"phases has {len(config.phases):,} entries, and the limit is {MAX_PHASES}.")
    if not 0 <= index < len(config.phases):
        raise ConfigError(
            f"The checkpoint's state.json is in phase {index + 1}, which the run does not have."
        )
    changes = flatten(config.phases[index])
    try:
        share = changes.pop("share", None)
        for key in changes:
            if not may_vary_by_phase(key):
                raise ConfigError(
                    f"{key} cannot change. Lengths, the batch size, data.weights, optim and the objective's "
                    "options can."
                )
        if (share is None) != any(key in changes for key in LENGTH_KEYS):
            raise ConfigError("give its length as one of share, train.steps, train.epochs and train.tokens.")
        for key, whole in to_settings(config).items():
            if share is not None and key in LENGTH_KEYS and whole is not None:
                earlier = [phase["share"] for phase in config.phases[:index] if "share" in phase]
                start = whole * sum(map(_parse_share, earlier))
                part = whole * _parse_share(share)
                changes[key] = part if key == "train.epochs" else max(1, round(start + part) - round(start))
        return with_settings(config, changes)
    except (ConfigError, OverflowError) as error:
        raise ConfigError(f"Phase {index + 1} in phases: {error}") from None


def _parse_share(share: float | str) -> float:
    with suppress(TypeError, ValueError):
        if 0 < float(share) <= 1:
            return float(share)
    raise ConfigError(f"share={share} should be above 0 and at most 1.")


def validate_stored(kind: Any, value: Any, where: str, error: type[InputError] = ModelError) -> Any:
    """Return a value that was read from JSON as a `kind`, or raise `error`. `where` names its source."""
    try:
        # As JSON, since only then do strict types take an array for a tuple and an object for a dataclass.
        return _type_adapter(kind).validate_json(json.dumps(value), strict=True)
    except ValidationError as failure:
        problem = failure.errors()[0]
        place = where + "".join(f": {part}" for part in problem["loc"])
        if problem["type"] == "missing":
            raise error(f"{place} is missing.") from None
        found = json.dumps(problem["input"], ensure_ascii=False, default=str)
        found = found if len(found) <= _QUOTED_CHARACTERS else f"{found[:_QUOTED_CHARACTERS]}..."
        raise error(f"{place} {problem['msg'].removeprefix('Input ')}, but is {found}.") from None
    except RecursionError:
        raise error(f"{where} is nested too deeply.") from None


def upgrade_settings(stored: Settings, *, fill: bool = True) -> Settings:
    """Bring stored settings up to date, so that the run resumes as it began.

    Values that were renamed get their new names. With `fill`, absent keys get the values that they had in
    effect: a run stores every key that it knows of, so one that is absent came later.
    """
    renamed = {key: new for key, old, new in _RENAMED_VALUES if stored.get(key) == old}
    has_phases = isinstance(phases := stored.get("phases"), list) and len(phases) > 1
    absent = _FORMAT_1 | (_SEPARATE_PHASES if has_phases else {})
    return (absent if fill else {}) | stored | renamed


def with_original_names(settings: Settings) -> Settings:
    """Undo the renaming of values, for digests: a rename must change no run's folder or mirror id."""
    return settings | {key: old for key, old, new in _RENAMED_VALUES if settings.get(key) == new}


class Pretraining(Section):
    """The `optim` keys that pre-trained a model, and the batch size that they were chosen for.

    A model that Etude made from scratch has them in its `config.json`, for later runs that start from it.
    """

    name: Literal["adamw", "muon", "lamb"]
    lr: NonNegative
    adamw_lr_ratio: NonNegative
    embedding_lr_ratio: NonNegative
    orthogonalisation: Literal["classic", "quick"]
    betas: tuple[Fraction, Fraction]
    batch_tokens: Count

    @classmethod
    def from_config(cls, config: ResolvedConfig) -> "Pretraining":
        """Take them from the config of a run that has no `model.pretrained`."""
        batch_tokens = config.train.batch_size * config.data.seq_len
        return cls(**config.optim.model_dump(include=set(cls.model_fields)), batch_tokens=batch_tokens)
