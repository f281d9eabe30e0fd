"""The JSON that Etude stores."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from etude.errors import InputError
from etude.files import write_text


def write_json(path: Path, value: Any, writer: str = "") -> None:
    write_text(path, to_json(value), writer)


def to_json(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False) + "\n"


def json_safe(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, Mapping):
        return {key: json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_safe(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def read_json(path: Path, error: type[InputError] = InputError) -> dict[str, Any]:
    try:
        if path.exists() and not path.is_file():  # a pipe or a device may never end
            raise error(f"{path} is not a file.")
        value = json.loads(path.read_bytes())
    except OSError as cause:
        raise error(f"Cannot read {path}: {cause.strerror}.") from None
    except (ValueError, RecursionError) as cause:
        raise error(f"{path} is not valid JSON: {cause}.") from None
    if not isinstance(value, dict):
        raise error(f"{path} should hold a JSON object.")
    return value


def json_lines(path: Path) -> Iterator[dict[str, Any]]:
    """The objects of a log, which may be missing, or have lines that a kill cut short."""
    if path.is_file():
        with path.open("rb") as file:
            for line in file:
                with suppress(ValueError, RecursionError):
                    if isinstance(row := json.loads(line), dict):
                        yield row
