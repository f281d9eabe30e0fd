"""The arguments of a call from Python, checked against their annotations as a command's are by its parser."""

import errno
import inspect
import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import wraps
from numbers import Number
from types import NoneType, UnionType
from typing import Any, ParamSpec, TypeVar, get_args, get_origin

from etude.errors import ConfigError, InputError, ModelError, suggest
from etude.utils.urls import is_url

P = ParamSpec("P")
T = TypeVar("T")

PathLike = str | os.PathLike[str]
Columns = str | Sequence[str] | None

_MODELS = ("model", "run")
_WORDS = {
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    str: "a string",
    Sequence: "a list of strings",
    Mapping: "a mapping",
}


def validate_arguments(function: Callable[P, T]) -> Callable[P, T]:
    """NumPy's numbers become Python's, and None stands for an argument's default."""
    signature = inspect.signature(function)
    parameters = signature.parameters
    takes_more = any(each.kind is each.VAR_KEYWORD for each in parameters.values())

    @wraps(function)
    def call(*arguments: P.args, **named: P.kwargs) -> T:
        if not takes_more:
            _refuse_unknown(named, _keywords(function))
        try:
            bound = signature.bind(*arguments, **named)
        except TypeError as error:
            raise ConfigError(f"{function.__name__}(): {error}.") from None
        for name, value in bound.arguments.items():
            own = parameters[name]
            if own.kind is own.VAR_POSITIONAL:
                bound.arguments[name] = tuple(conformed(name, each, own.annotation) for each in value)
            elif own.kind is not own.VAR_KEYWORD:
                bound.arguments[name] = _given(own, value)
        return function(*bound.args, **bound.kwargs)

    return call


def parse_options(kind: Callable[..., T], options: Mapping[str, Any], verb: Callable[..., Any]) -> T:
    """A dataclass of the `**options` that `verb` was called with."""
    fields = inspect.signature(kind).parameters
    _refuse_unknown(options, [*fields, *_keywords(verb)])
    return kind(**{name: _given(fields[name], value) for name, value in options.items()})


def conformed(name: str, value: Any, kind: Any) -> Any:
    kinds = get_args(kind) if isinstance(kind, UnionType) else (kind,)
    if os.PathLike[str] in kinds:
        return _path(name, value)
    for each in kinds:
        with suppress(TypeError, ValueError, OverflowError, RuntimeError):  # the last is a tensor's
            return _as(each, value)
    wanted = " or ".join(_WORDS[get_origin(each) or each] for each in kinds if each is not NoneType)
    raise ConfigError(f"{name} should be {wanted}, not {describe_value(value)}.")


def describe_value(value: Any) -> str:
    """Without quoting it, since it may be data."""
    if value is None or isinstance(value, Number):
        return str(value)
    name = type(value).__name__
    return f"{'an' if name[0] in 'aeiouAEIOU' else 'a'} {name}"


def _given(parameter: inspect.Parameter, value: Any) -> Any:
    if value is None and parameter.default is not parameter.empty:
        return parameter.default
    if parameter.annotation in (Any, parameter.empty):
        return value
    return conformed(parameter.name, value, parameter.annotation)


def _as(kind: Any, value: Any) -> Any:
    origin = get_origin(kind) or kind
    if origin is Any or (origin is str and isinstance(value, str)):
        return value
    if origin is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    if origin is bool and value in (True, False):
        return bool(value)
    if origin is int:
        return int(value) if isinstance(value, float) and value.is_integer() else operator.index(value)
    if origin is float and not isinstance(value, str | bytes):
        return value if type(value) is int else float(value)
    if origin is Sequence and isinstance(value, Iterable) and not isinstance(value, Mapping):
        return [_as(str, item) for item in ([value] if isinstance(value, str) else value)]
    if origin is Mapping and isinstance(value, Mapping):
        return {str(key): _as(get_args(kind)[1], item) for key, item in value.items()}
    raise TypeError


def _path(name: str, value: Any) -> str:
    error: type[InputError] = ModelError if name in _MODELS else ConfigError
    if not isinstance(value, str | os.PathLike):
        remedy = " A loaded model's is its .source." * hasattr(value, "network")
        raise error(f"{name} should be a path, not {describe_value(value)}.{remedy}")
    if not can_be_path(path := os.fsdecode(value)):
        raise error(f"{name} should be a path, but no file can have such a name.")
    return path


def can_be_path(text: str) -> bool:
    """Asking the system about one that cannot be raises, where a missing file does not."""
    try:
        os.stat(text)  # noqa: PTH116  as typed
    except ValueError:  # a zero byte, or half of a surrogate pair
        return False
    except OSError as error:
        return error.errno != errno.ENAMETOOLONG or is_url(text)
    return True


def _keywords(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]


def _refuse_unknown(given: Iterable[str], known: Sequence[str]) -> None:
    for name in given:
        if name not in known:
            raise ConfigError(f"There is no option {name}. {suggest(name, dict.fromkeys(known))}")
