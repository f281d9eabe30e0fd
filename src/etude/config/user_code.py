"""Classes of the user's own, named as `file.py:Class` or `module:Class`.

A file runs only if the command's own recipe names it, and never because a stored config does. Stored
names are matched without their folder, so a project may move.
"""

import re
import sys
from collections.abc import Iterable
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from etude.errors import ConfigError, suggest
from etude.utils.files import display_path, expand_user, file_digest

_IN_A_FILE = re.compile(r"(.+\.py):(\w+)", re.DOTALL)
_allowed: dict[str, str] = {}  # whole names, by their portable form
_given: dict[str, type] = {}  # classes that were passed as such
_running: list[Path] = []


def absolute_name(name: Any) -> Any:
    found = _IN_A_FILE.fullmatch(name) if isinstance(name, str) else None
    return f"{expand_user(found[1]).absolute()}:{found[2]}" if found else name


def portable_name(name: str) -> str:
    found = _IN_A_FILE.fullmatch(name)
    return f"{Path(found[1]).name}:{found[2]}" if found else name


def register_class(kind: type) -> str:
    """By its file if that is no part of a package, so that other processes and later commands find it."""
    module = sys.modules.get(kind.__module__)
    file = getattr(module, "__file__", None) or ""
    alone = file.endswith(".py") and "." not in kind.__module__ and not hasattr(module, "__path__")
    name = f"{Path(file).absolute() if alone else kind.__module__}:{kind.__name__}"
    _given[name] = kind
    return name


def allow(names: Iterable[str]) -> None:
    if _running:
        raise ConfigError(
            f"{display_path(_running[-1])} trains when it is imported. Put that under `if __name__ == '__main__':`."
        )
    _allowed.update({portable_name(name): name for name in names if _IN_A_FILE.fullmatch(name)})


def allowed_names() -> list[str]:
    return list(_allowed.values())


def check_reachable(key: str, name: str) -> None:
    """By a new process, which knows only the name."""
    kind = _given.get(_allowed.get(portable_name(name), name))
    if kind and (kind.__qualname__ != kind.__name__ or name.startswith("__main__:")):
        raise ConfigError(
            f"{key}: other processes cannot import {kind.__name__}. Define it at the top of a .py file."
        )


def find_class(key: str, name: str, base: type) -> Any:
    if _IN_A_FILE.fullmatch(name) and portable_name(name) not in _allowed:
        raise ConfigError(f"That run's {key} is code of its own. To run it, give {key}={name}.")
    name = _allowed.get(portable_name(name), name)
    place, _, attribute = name.rpartition(":")
    if (found := _given.get(name)) is None:
        try:
            module = _module_in(Path(place)) if place.endswith(".py") else import_module(place)
        except (ImportError, ValueError, FileNotFoundError, SyntaxError) as error:
            reason = "there is no such file" if isinstance(error, FileNotFoundError) else error
            raise ConfigError(f"{key}={name}: {reason}.") from None
        if (found := getattr(module, attribute, None)) is None:
            classes = [own for own, value in vars(module).items() if _is_a(value, base)] or ["nothing"]
            raise ConfigError(f"{key}={name}: there is no {attribute} in it. {suggest(attribute, classes)}")
    if not _is_a(found, base):
        raise ConfigError(f"{key}={name}: that is not a subclass of {base.__name__}.")
    return found


def _is_a(value: Any, base: type) -> bool:
    return isinstance(value, type) and issubclass(value, base)


def _module_in(path: Path) -> ModuleType:
    """Run once for each content that the file has. It may import its neighbours."""
    name = f"_etude_{file_digest(path)[:16]}"
    if name not in sys.modules or sys.modules[name].__file__ != str(path):
        spec = spec_from_file_location(name, path)
        assert spec is not None
        module = sys.modules[name] = module_from_spec(spec)  # dataclasses look it up there
        sys.path.append(str(path.parent))
        _running.append(path)
        try:  # from the source, since cached bytecode misses an edit made within a second
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
        finally:
            _running.pop()
            sys.path.pop(len(sys.path) - 1 - sys.path[::-1].index(str(path.parent)))
    return sys.modules[name]
