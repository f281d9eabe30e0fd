"""promised.yaml lists what a program may rely on. Running this file adds what is new, and removes nothing."""

import dataclasses
import inspect
import re
from pathlib import Path

import pytest
import yaml
from typer.main import get_command

import etude
import etude.extend
import etude.testing
from etude.cli.arguments import list_parameters
from etude.cli.main import app
from etude.config.recipes import built_in_recipes
from etude.evaluation.options import TASKS
from etude.workflows.recipe_schema import OBJECTIVES, key_schemas, option_schemas

PROMISED = Path(__file__).with_name("promised.yaml")
PAGES = [
    Path(__file__).parents[1] / "docs" / name
    for name in ("reference/python.md", "guides/extending.md", "guides/planning.md")
]
CONSTRUCTED = [
    "Batch",
    "Continuous",
    "Derived",
    "Findings",
    "Interrupted",
    "Masker",
    "Output",
    "Piece",
    "Shuffled",
    "Splits",
]


def parameters(function):
    """A number is a position, and `!` marks what every caller has to give."""
    words = []
    given = [own for own in inspect.signature(function).parameters.values() if own.name != "self"]
    for position, own in enumerate(given):
        if own.kind in (own.VAR_POSITIONAL, own.VAR_KEYWORD):
            words.append("*" if own.kind is own.VAR_POSITIONAL else "**")
        else:
            words.append(own.name if own.kind is own.KEYWORD_ONLY else f"{position}:{own.name}")
            words += [f"!{own.name}"] * (own.default is own.empty)
    return words


def members(owner, described):
    """Those that the manual names, but for what comes from another public class."""
    bases = [base for base in owner.__mro__[1:] if base.__module__.startswith("etude.")]
    inherited = {own for base in bases if base.__name__ in etude.extend.__all__ for own in dir(base)}
    declared = {own for base in (owner, *bases) for own in (*vars(base), *inspect.get_annotations(base))}
    return sorted(declared & described - inherited)


def python_names():
    quoted = re.findall(r"`([^`\n]+)`", " ".join(page.read_text(encoding="utf-8") for page in PAGES))
    described = {word for code in quoted for word in re.findall(r"\b[A-Za-z]\w*", code.partition("(")[0])}
    for module in (etude, etude.extend, etude.testing):
        yield module.__name__, list(module.__all__)
        for name in module.__all__:
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            if inspect.isfunction(value) or name in CONSTRUCTED:
                yield f"{path}()", parameters(value)
            if inspect.isclass(value) and (found := members(value, described)):
                yield path, found
                for member in found:
                    if inspect.isfunction(method := getattr(value, member, None)):
                        yield f"{path}.{member}()", parameters(method)
    yield "etude plan --json", [own.name for own in dataclasses.fields(etude.Plan)]


def offered():
    verbs = get_command(app).commands
    return {
        **dict(python_names()),
        "verbs": list(verbs),
        **{
            f"etude {name}": [own.flag for own in list_parameters(verb) if own.flag]
            for name, verb in verbs.items()
        },
        "recipes": list(built_in_recipes()),
        "tasks": list(TASKS),
        "keys": list(key_schemas()),
        **{f"objective {name}": list(option_schemas(name)) for name in OBJECTIVES if name != "own"},
    }


def promised():
    return {name: words.split() for name, words in yaml.safe_load(PROMISED.read_text()).items()}


def broken(before, now):
    """A name that has gone or moved, or an argument that has become required."""
    found = [name for name in before if name not in now]
    for name in before.keys() & now.keys():
        found += [f"{name} {word}" for word in before[name] if word[0] != "!" and word not in now[name]]
        found += [f"{name} {word}" for word in now[name] if word[0] == "!" and word not in before[name]]
    return found


def test_every_promised_name_still_works():
    assert broken(promised(), offered()) == []


def test_every_public_name_is_on_record():
    known = promised()
    new = [
        (name, word) for name, words in offered().items() for word in words if word not in known.get(name, ())
    ]
    assert new == [], "run python tests/test_public_names.py"


@pytest.mark.parametrize(
    ("now", "breaks"),
    [
        (lambda a, b=1, c=2, *, d=3, e=4: None, False),
        (lambda a=0, b=1, *, d=3: None, False),
        (lambda a, c=2, b=1, *, d=3: None, True),
        (lambda a, b, *, d=3: None, True),
        (lambda a, b=1, *, e=3: None, True),
        (lambda a, b=1, *, d=3, e: None, True),
    ],
)
def test_only_a_change_that_breaks_a_caller_counts(now, breaks):
    before = parameters(lambda a, b=1, *, d=3: None)
    assert bool(broken({"f": before}, {"f": parameters(now)})) == breaks


if __name__ == "__main__":
    names = promised()
    if lost := broken(names, offered()):
        raise SystemExit(f"Promised, and no longer kept: {', '.join(lost)}")
    merged = {
        name: " ".join(dict.fromkeys([*names.get(name, ()), *words])) for name, words in offered().items()
    }
    PROMISED.write_text(yaml.safe_dump(merged, sort_keys=False, width=110))
