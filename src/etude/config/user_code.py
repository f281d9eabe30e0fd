"""Classes and functions of the user's own, named as `file.py:Class` or `module:Class`.

A file runs only if the command's own recipe names it, and never because a stored config does. Stored
names are matched without their folder, so a project may move.
"""

import re
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from etude.errors import ConfigError, suggest
from etude.utils.files import display_path, expand_user, file_digest

_FILE_AND_CLASS = re.compile(r"(.+\.py):(\w+)", re.DOTALL)
_MODULE_AND_CLASS = re.compile(r"[\w.]+:\w+")
_allowed: dict[str, str] = {}  # absolute names, by their portable form
_registered: dict[str, Any] = {}  # the classes and functions that Python callers passed, by name
_importing: list[Path] = []


def is_code(name: str) -> bool:
    """Return whether a name has the form of a class or a function, and not that of a model."""
    return bool(_FILE_AND_CLASS.fullmatch(name) or _MODULE_AND_CLASS.fullmatch(name))


def absolute_name(name: Any) -> Any:
    """Make the path in `file.py:Class` absolute. Any other value is returned as it is."""
    found = _FILE_AND_CLASS.fullmatch(name) if isinstance(name, str) else None
    return f"{expand_user(found[1]).absolute()}:{found[2]}" if found else name


def portable_name(name: str) -> str:
    """Drop the folder from `folder/file.py:Class`."""
    found = _FILE_AND_CLASS.fullmatch(name)
    return f"{Path(found[1]).name}:{found[2]}" if found else name


def register(kind: Any) -> str:
    """Remember a class or function, and return a name by which other processes and commands can find it."""
    if not getattr(kind, "__name__", "").isidentifier():  # a run is known by the names of its code
        raise ConfigError(
            "A run knows its functions by their names, which a lambda, a partial or an object lacks. "
            "Call it from a function that you define with def."
        )
    module = sys.modules.get(kind.__module__)
    file = getattr(module, "__file__", None) or ""
    # A file that is no part of a package is named by its path.
    alone = file.endswith(".py") and "." not in kind.__module__ and not hasattr(module, "__path__")
    name = f"{Path(file).absolute() if alone else kind.__module__}:{kind.__name__}"
    _registered[name] = kind
    return name


def allow(names: Iterable[str]) -> None:
    """Let `find_class` run the files among these class names."""
    if _importing:
        file = display_path(_importing[-1])
        raise ConfigError(f"{file} trains when it is imported. Put that under `if __name__ == '__main__':`.")
    given = [name for name in names if is_code(name)]
    refuse_namesakes(given, given)
    _allowed.update({portable_name(name): name for name in given})


def refuse_namesakes(names: Sequence[str], things: Sequence[Any]) -> None:
    """Raise if two different things have one name but for its folder, since only one of them would run."""
    seen: dict[str, Any] = {}
    for name, thing in zip(map(portable_name, names), things, strict=True):
        if seen.setdefault(name, thing) != thing:
            raise ConfigError(
                f"Two different functions or classes are both called {name}. Rename one of them."
            )


def allowed_names() -> list[str]:
    """Return the names that `allow` accepted, to hand to other processes."""
    return list(_allowed.values())


def check_reachable(key: str, name: str) -> None:
    """Raise if a new process, which knows only the name, could not import the class."""
    kind = _registered.get(_allowed.get(portable_name(name), name))
    if kind and (kind.__qualname__ != kind.__name__ or name.startswith("__main__:")):
        raise ConfigError(
            f"{key}: other processes cannot import {kind.__name__}. Define it at the top of a .py file."
        )


def find_class(key: str, name: str, base: type) -> Any:
    """Import the subclass of `base` that has this name. Errors cite the config key `key`."""
    if _FILE_AND_CLASS.fullmatch(name):
        _require_allowed(key, name)
    return _find(key, name, partial(_is_subclass, base=base), f"a subclass of {base.__name__}")


def find_function(key: str, name: str) -> Any:
    """Import the function that has this name. Since any would run, even a module's has to be allowed."""
    _require_allowed(key, name)
    return _find(key, name, callable, "a function")


def _require_allowed(key: str, name: str) -> None:
    if portable_name(name) not in _allowed:
        raise ConfigError(f"That run's {key} is code of its own. To run it, give {key}={name}.")


def _find(key: str, name: str, fits: Callable[[Any], bool], expected: str) -> Any:
    name = _allowed.get(portable_name(name), name)
    place, _, attribute = name.rpartition(":")
    found = _registered.get(name)
    if found is None:
        try:
            module = _import_file(Path(place)) if place.endswith(".py") else import_module(place)
        except (ImportError, ValueError, FileNotFoundError, SyntaxError) as error:
            reason = "there is no such file" if isinstance(error, FileNotFoundError) else error
            raise ConfigError(f"{key}={name}: {reason}.") from None
        found = getattr(module, attribute, None)
        if found is None:
            others = [own for own, value in vars(module).items() if fits(value)] or ["nothing"]
            raise ConfigError(f"{key}={name}: there is no {attribute} in it. {suggest(attribute, others)}")
    if not fits(found):
        raise ConfigError(f"{key}={name}: that is not {expected}.")
    return found


def _is_subclass(value: Any, base: type) -> bool:
    return isinstance(value, type) and issubclass(value, base)


def _import_file(path: Path) -> ModuleType:
    """Run a file as a module, once for each content that it has. It may import its neighbours."""
    name = f"_etude_{file_digest(path)[:16]}"
    if name not in sys.modules or sys.modules[name].__file__ != str(path):
        spec = spec_from_file_location(name, path)
        assert spec is not None
        module = sys.modules[name] = module_from_spec(spec)  # dataclasses look it up there
        sys.path.append(str(path.parent))
        _importing.append(path)
        try:  # from the source, since cached bytecode misses an edit made within a second
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
        finally:
            _importing.pop()
            sys.path.pop(len(sys.path) - 1 - sys.path[::-1].index(str(path.parent)))
    return sys.modules[name]
