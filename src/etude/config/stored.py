"""Reading what an earlier run stored: validating its values, and upgrading its settings."""

import json
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter, ValidationError

from etude.config.fields import Count, Fraction, NonNegative, Section
from etude.config.schema import BACKEND_FAMILY, ResolvedConfig
from etude.config.settings import Settings
from etude.errors import InputError, ModelError

StoredInt = Annotated[int, Field(ge=0, lt=2**63)]
_QUOTED_CHARACTERS = 60
_type_adapter = cache(TypeAdapter)
# What a run of format 1 did, where the default of the key says otherwise.
_FORMAT_1: Settings = {"data.segment_columns": [], "data.special_tokens": "text"}
_RENAMED_VALUES = [("model.family", "adapter", BACKEND_FAMILY)]  # the key, its old value and its new one
PRETRAINING = "etude_pretraining"  # the field of a model's config.json that holds a `Pretraining`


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
    return (_FORMAT_1 if fill else {}) | stored | renamed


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
