"""Validation of the arguments of Python calls, by pydantic, with errors that never quote a value.

An argument may be confidential data, which pydantic's own errors would print. pydantic is imported at the
first call, so that `import etude` stays fast.
"""

import errno
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial, wraps
from inspect import Parameter, signature
from numbers import Number
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, ParamSpec, TypeVar, get_args, get_origin

from etude.errors import ConfigError, ModelError, suggest
from etude.utils.files import expand_user
from etude.utils.urls import is_url, strip_credentials

P = ParamSpec("P")
T = TypeVar("T")

PathLike = str | os.PathLike[str]
Columns = str | Sequence[str] | None

_TYPE_NAMES = {
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    str: "a string",
    Sequence: "a list of strings",
    Mapping: "a mapping",
}
# For the options that `transformers` has under these names.
_HINTS = {
    "revision": "Put it in the model's name, as in OWNER/NAME@v1.",
    "do_sample": "Text is sampled, unless temperature=0.",
    "num_beams": "Use beams.",
    "num_return_sequences": "Use samples.",
    "max_length": "Use max_new_tokens to generate, or context to read.",
    "load_in_4bit": 'Use quantize="nf4".',
}


def validate_arguments(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a public function, so that an argument that its annotation rules out raises an `InputError`.

    NumPy's and PyTorch's numbers become Python's, paths become strings, and None stands for the default.
    """

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if all(each.kind is not each.VAR_KEYWORD for each in signature(function).parameters.values()):
            _refuse_unknown(kwargs, function)
        try:
            signature(function).bind(*args, **kwargs)
        except TypeError as error:
            raise ConfigError(f"{function.__name__}(): {error}.") from None
        return _with_pydantic(function)(*args, **kwargs)

    return call


def parse_options(kind: Callable[..., T], options: Mapping[str, Any], caller: Callable[..., Any]) -> T:
    """Validate the `**options` that `caller` was given, and return them as the dataclass `kind`."""
    _refuse_unknown(options, kind, caller)
    return _with_pydantic(kind)(**options)


def to_output_path(given: PathLike | None) -> Path | None:
    """Return an `output` argument as a path, and refuse a URL."""
    if given and is_url(os.fspath(given)):
        url = strip_credentials(os.fspath(given))
        raise ConfigError(f"Cannot write to {url}: the output has to be a file on this machine.")
    return expand_user(given) if given else None


def describe_value(value: Any) -> str:
    """Describe a value for an error: a number as it is, and anything else, which may be data, by its type."""
    if value is None or isinstance(value, Number):
        return str(value)
    name = type(value).__name__
    return f"{'an' if name[0] in 'aeiouAEIOU' else 'a'} {name}"


def can_be_path(text: str) -> bool:
    """Return whether a file could have this name. If not, even testing for its existence raises."""
    try:
        os.stat(text)  # noqa: PTH116  as typed
    except ValueError:  # a zero byte, or half of a surrogate pair
        return False
    except OSError as error:
        return error.errno != errno.ENAMETOOLONG or is_url(text)
    return True


@cache
def _with_pydantic(function: Callable[..., T]) -> Callable[..., T]:
    from pydantic import WrapValidator, validate_call

    @wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> T:
        return function(*args, **kwargs)

    # The return annotation is left out, since resolving it could import PyTorch.
    call.__annotations__ = {
        name: Annotated[parameter.annotation, WrapValidator(partial(_validate, parameter))]
        for name, parameter in signature(function).parameters.items()
        if parameter.annotation is not parameter.empty
    }
    return validate_call(config={"strict": True})(call)


def _validate(parameter: Parameter, value: Any, validate: Callable[[Any], Any]) -> Any:
    name, annotation = parameter.name, parameter.annotation
    if value is None and parameter.default is not parameter.empty:
        return parameter.default
    if annotation is Any:
        return value
    kinds = get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)
    kinds = tuple(get_origin(kind) or kind for kind in kinds if kind is not NoneType)
    if os.PathLike in kinds:
        return _validate_path(name, value)
    try:
        return validate(_to_builtin(value, kinds))
    except ValueError:
        expected = " or ".join(_TYPE_NAMES[kind] for kind in kinds)
        raise ConfigError(f"{name} should be {expected}, not {describe_value(value)}.") from None


def _to_builtin(value: Any, kinds: tuple[Any, ...]) -> Any:
    """Make the conversions that lose nothing, but that pydantic's strict mode refuses."""
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    value = value.tolist() if hasattr(value, "tolist") else value  # an array, a tensor, or a scalar of one
    if isinstance(value, Mapping):
        return {str(key): item for key, item in value.items()}
    if isinstance(value, str):
        return [value] if kinds == (Sequence,) else value
    if bool in kinds and value in (0, 1):
        return bool(value)
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return list(value) if Sequence in kinds and isinstance(value, Iterable) else value


def _validate_path(name: str, value: Any) -> str:
    error = ModelError if name in ("model", "run") else ConfigError
    if not isinstance(value, str | os.PathLike):
        remedy = " A loaded model's is its .source." if hasattr(value, "network") else ""
        raise error(f"{name} should be a path, not {describe_value(value)}.{remedy}")
    if not can_be_path(os.fsdecode(value)):
        raise error(f"{name} should be a path, but no file can have such a name.")
    return os.fsdecode(value)


def _refuse_unknown(given: Iterable[str], *functions: Callable[..., Any]) -> None:
    parameters = [each for function in functions for each in signature(function).parameters.values()]
    known = [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    for name in given:
        if name not in known:
            hint = _HINTS.get(name) or suggest(name, dict.fromkeys(known))
            raise ConfigError(f"There is no option {name}. {hint}")
