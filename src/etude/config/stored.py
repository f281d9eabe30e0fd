"""Values from a stored file, checked against the types that the code takes them for.

Reading the settings of a run that began before some keys existed.

How a model that Etude made from scratch was optimized. Its `config.json` says so, for later runs.
"""

import json
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter, ValidationError

from etude.config.fields import Count, Fraction, NonNegative, Section
from etude.config.schema import ResolvedConfig
from etude.config.settings import Settings
from etude.errors import InputError, ModelError

StoredInt = Annotated[int, Field(ge=0, lt=2**63)]
_QUOTED_CHARACTERS = 60
_adapter = cache(TypeAdapter)


def validate_stored(kind: Any, value: Any, where: str, error: type[InputError] = ModelError) -> Any:
    """`value`, which was read from JSON, as a `kind`. `where` names the file, or the field."""
    try:
        # As JSON, since only then do strict types take an array for a tuple and an object for a dataclass.
        return _adapter(kind).validate_json(json.dumps(value), strict=True)
    except ValidationError as failure:
        problem = failure.errors()[0]
        found = "" if problem["type"] == "missing" else f", but is {_brief(problem['input'])}"
        place = "".join(f": {part}" for part in problem["loc"])
        reason = "is missing" if not found else problem["msg"].removeprefix("Input ")
        raise error(f"{where}{place} {reason}{found}.") from None
    except RecursionError:
        raise error(f"{where} is nested too deeply.") from None


def _brief(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text[:_QUOTED_CHARACTERS] + "..." * (len(text) > _QUOTED_CHARACTERS)


# What a run of format 1 did, where the default of the key says otherwise.
_FORMAT_1: Settings = {"data.segment_columns": [], "data.special_tokens": "text"}


def upgrade_settings(stored: Settings) -> Settings:
    """Fill in the keys that stored settings lack, so that the run goes on as it began.

    A run stores every key that it knows of, so one that is absent came later.
    """
    return _FORMAT_1 | stored


PRETRAINING = "etude_pretraining"  # the field of `config.json`


class Pretraining(Section):
    """The keys of `optim` that belong with the model's weights, and the batch that they were chosen for."""

    name: Literal["adamw", "muon", "lamb"]
    lr: NonNegative
    adamw_lr_ratio: NonNegative
    embedding_lr_ratio: NonNegative
    orthogonalisation: Literal["classic", "quick"]
    betas: tuple[Fraction, Fraction]
    batch_tokens: Count

    @classmethod
    def of(cls, config: ResolvedConfig) -> "Pretraining":
        """From the resolved config of a run that has no `model.pretrained`."""
        batch_tokens = config.train.batch_size * config.data.seq_len
        return cls(**config.optim.model_dump(include=set(cls.model_fields)), batch_tokens=batch_tokens)
