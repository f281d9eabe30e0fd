"""The building blocks of the schema: the base class of its sections, and the types of its values."""

import codecs
import os
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema

from etude.config import user_code
from etude.utils.files import expand_user
from etude.utils.urls import is_url, strip_credentials


class Section(BaseModel):
    """A group of config keys. The docstring under a key is its help text."""

    model_config = ConfigDict(
        extra="forbid", use_attribute_docstrings=True, coerce_numbers_to_str=True, allow_inf_nan=False
    )


class Free:
    """Marks a key that does not affect the result, and so is free to change when a run resumes."""


def _whole_number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a whole number")
    if isinstance(value, str) and "e" in value.lower():  # 1e6
        with suppress(ValueError):
            return float(value)
    return value


def _absolute(value: Any) -> Any:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if value == "":
        raise ValueError("should be a path")
    if is_url(value) and not value.startswith("file://"):
        return strip_credentials(value)
    value = value.removeprefix("file://") if isinstance(value, str) else value
    return str(expand_user(value).absolute()) if isinstance(value, str) else value


def absolute_if_local(value: Any) -> Any:
    """Make a model's name absolute if it is a path that exists, and leave a name on the hub as it is."""
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    # Path.exists would raise for a name that is too long.
    is_local = isinstance(value, str) and os.path.exists(expand_user(value))  # noqa: PTH110
    return _absolute(value) if is_local else value


def split_revision(name: str) -> tuple[str, str | None]:
    """Return the repository and the revision, if any, of a hub model's name such as `OWNER/NAME@v1`."""
    repository, _, revision = name.partition("@")
    return repository, revision or None


def join_revision(repository: str, revision: str | None) -> str:
    """Return the name of a hub model at a revision, or at its latest."""
    return f"{repository}@{revision}" if revision else repository


def _text_encoding(name: str) -> str:
    """Return Python's own name for an encoding, so that two spellings of it make the same run."""
    try:
        "a".encode(name)  # which also refuses codecs that are not for text, such as base64
    except (LookupError, ValueError):
        raise ValueError("should be the name of an encoding, such as cp1252 or shift_jis") from None
    return codecs.lookup(name).name


Count = Annotated[int, Field(ge=1), BeforeValidator(_whole_number)]
Natural = Annotated[int, Field(ge=0), BeforeValidator(_whole_number)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Probability = Annotated[float, Field(ge=0, le=1)]
OpenFraction = Annotated[float, Field(gt=0, lt=1)]
Interval = Natural | Literal["epoch"]
# Paths are made absolute, so that a stored config works from any directory. URLs lose their credentials.
LocalPath = Annotated[str, BeforeValidator(_absolute), WithJsonSchema({"type": "string", "format": "path"})]
Encoding = Annotated[str, AfterValidator(_text_encoding)]
ClassName = Annotated[str, BeforeValidator(user_code.absolute_name)]
ModelName = Annotated[
    str, BeforeValidator(absolute_if_local), WithJsonSchema({"type": "string", "format": "model"})
]
