"""promised.yaml lists what a program may rely on.

The promised attributes and methods of each class are listed there by hand, under the class's name: add one
when the manual documents it. Running this file adds everything else that is new (exported names, parameters,
commands, flags and config keys), and removes nothing.
"""

import dataclasses
import dis
import inspect
from pathlib import Path

import pytest
import yaml
from typer.main import get_command

import etude
import etude.extend
import etude.testing
from etude.assembly.recipe_schema import OBJECTIVES, key_schemas, option_schemas
from etude.cli.arguments import list_parameters
from etude.cli.main import app
from etude.config.recipes import built_in_recipes
from etude.evaluation.registry import EVAL_TASKS

PROMISED = Path(__file__).with_name("promised.yaml")
# The classes whose constructors users call.
CONSTRUCTED = [
    "Batch",
    "Continuous",
    "Derived",
    "EvalResult",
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
            if own.default is own.empty:
                words.append(f"!{own.name}")
    return words


def has_member(owner, name):
    """Whether the class has the method or field, or one of its methods sets it on `self`."""
    bases = [base for base in owner.__mro__ if base.__module__.startswith("etude.")]
    if hasattr(owner, name) or any(name in inspect.get_annotations(base) for base in bases):
        return True
    methods = [value for base in bases for value in vars(base).values() if inspect.isfunction(value)]
    instructions = (instruction for method in methods for instruction in dis.get_instructions(method))
    return any(each.opname == "STORE_ATTR" and each.argval == name for each in instructions)


def python_names():
    listed = promised()
    for module in (etude, etude.extend, etude.testing):
        yield module.__name__, list(module.__all__)
        for name in module.__all__:
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            if inspect.isfunction(value) or name in CONSTRUCTED:
                yield f"{path}()", parameters(value)
            if path in listed:
                yield path, [member for member in listed[path] if has_member(value, member)]
                for member in listed[path]:
                    if inspect.isfunction(method := getattr(value, member, None)):
                        yield f"{path}.{member}()", parameters(method)
    yield "etude plan --json", [own.name for own in dataclasses.fields(etude.Plan)]


def offered():
    commands = get_command(app).commands
    return {
        **dict(python_names()),
        "commands": list(commands),
        **{
            f"etude {name}": [own.flag for own in list_parameters(command) if own.flag]
            for name, command in commands.items()
        },
        "recipes": list(built_in_recipes()),
        "tasks": list(EVAL_TASKS),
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
