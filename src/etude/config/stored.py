"""Values from a stored file, checked against the types that the code takes them for."""

import json
from functools import cache
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from etude.errors import InputError, ModelError

Whole = Annotated[int, Field(ge=0, lt=2**63)]
_QUOTED_CHARACTERS = 60
_adapter = cache(TypeAdapter)


def conforming(kind: Any, value: Any, where: str, error: type[InputError] = ModelError) -> Any:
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
