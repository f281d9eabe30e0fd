"""The text of docs/reference/keys-and-commands.md."""

import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from typer.main import get_command

from etude.assembly.recipe_schema import Schema, alternatives, json_type, key_schemas, value_schemas
from etude.cli.arguments import list_parameters, usage_pieces
from etude.cli.main import app
from etude.config.recipes import built_in_recipes, load_recipe
from etude.config.settings import DATA_KEYS, FREE_KEYS
from etude.objectives.registry import BUILT_IN, find_objective, list_variants

_INTRODUCTION = """\
<!-- Written by `make docs` from the code. Change the docstrings there, not this page. -->
# Keys and commands

The command line prints the same information as this page:

```sh
etude recipes gpt    # every key of a recipe, with its meaning
etude train --help
```

This page lists the [recipes](#recipes), [keys](#keys), [objectives](#objectives) and [commands](#commands).
A key is set as
`key=value` after the recipe's name, or in a [recipe file](../guides/training.md#recipe-files)."""
_KEYS = """\
A recipe's own settings replace the defaults shown here. Where none is shown, the key is off, or follows from
the data and the model as its meaning says. On the command line, `null` unsets a key. A *model* is a run
folder, a checkpoint, a Hugging Face folder or a hub name.

The last column says what may differ when a run [resumes](../guides/runs.md#resuming): *any* value;
or the *path*, if the content is the same. Every other key stays as the run began."""
_KINDS = {"integer": "integer", "number": "number", "boolean": "boolean", "string": "text"}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def reference() -> str:
    """Return the reference page: every recipe, key, objective option and command."""
    return "\n\n".join([_INTRODUCTION, *_recipes(), *_keys(), *_objectives(), *_commands()]) + "\n"


def _recipes() -> list[str]:
    rows = []
    for name, summary in built_in_recipes().items():
        recipe = load_recipe(name)
        objectives = list_variants(recipe.config().objective.name)
        settings = {key: value for key, value in recipe.defaults.items() if key != "objective.name"}
        rows.append(
            [
                f"`{name}`",
                _escape(summary),
                ", ".join(f"[`{own}`](#{own})" for own in objectives),
                " ".join(f"`{key}={_value(value)}`" for key, value in settings.items()),
            ]
        )
    return ["## Recipes", _table(["Recipe", "What it does", "Objective", "Its own settings"], rows)]


def _keys() -> list[str]:
    sections: dict[str, dict[str, Schema]] = {}
    for key, schema in key_schemas().items():
        sections.setdefault(f"`{key.partition('.')[0]}.*`" if "." in key else "Top level", {})[key] = schema
    parts = ["## Keys", _KEYS]
    for title, keys in sections.items():
        parts += [f"### {title}", _key_table(keys, DATA_KEYS)]
    return parts


def _objectives() -> list[str]:
    parts, listed = ["## Objectives"], dict[str, dict[str, Schema]]()
    for name in BUILT_IN:
        kind = find_objective(name)
        options = value_schemas(kind.Options, "objective.")
        del options["objective.name"]
        bases = [other for other in listed if listed[other] and _includes(options, listed[other])]
        own = {key: schema for key, schema in options.items() if not any(key in listed[b] for b in bases)}
        listed[name] = {} if bases else options
        parts.append(f"### `{name}`")
        if bases:
            links = " and ".join(f"[`{base}`](#{base})" for base in bases)
            parts.append(f"It has the options of {links}{', and these:' if own else '.'}")
        if own or not bases:
            parts.append(_key_table(own, kind.movable_keys) if own else "It has no options.")
    return parts


def _includes(options: Mapping[str, Schema], others: Mapping[str, Schema]) -> bool:
    return all(options.get(key) == schema for key, schema in others.items())


def _commands() -> list[str]:
    group: Any = get_command(app)
    parts = ["## Commands", _parameter_table(group)]
    for name, command in group.commands.items():
        usage = f"`{' '.join(['etude', name, *usage_pieces(command)])}`"
        summary = _escape(" ".join((command.help or "").split()))
        parts += [f"### `etude {name}`", usage, summary, _parameter_table(command)]
    return parts


def _parameter_table(command: Any) -> str:
    return _table(
        ["It takes", "Meaning"], ([f"`{own}`", _escape(own.help)] for own in list_parameters(command))
    )


def _key_table(keys: Mapping[str, Schema], movable: Collection[str]) -> str:
    rows = (
        [
            f"`{key}`",
            _type(schema),
            "" if schema["default"] in (None, []) else f"`{_value(schema['default'])}`",
            _escape(schema["description"]),
            "any" if key in FREE_KEYS else "path" if key in movable else "",
        ]
        for key, schema in keys.items()
    )
    return _table(["Key", "Type", "Default", "Meaning", "On resume"], rows)


def _type(schema: Schema) -> str:
    names = [name for form in alternatives(schema) for name in _type_names(form)]
    *others, last = dict.fromkeys(names)
    return f"{', '.join(others)} or {last}" if others else last


def _type_names(form: Schema) -> list[str]:
    if "enum" in form:
        return [f"`{value}`" for value in form["enum"]]
    if (kind := json_type(form)) == "null":
        return []
    if kind == "array":
        entries = _type(form["items"])
        entries = f"({entries})" if " " in entries else entries
        return [f"{'pair' if form.get('maxItems') == 2 else 'list'} of {entries}"]
    if kind == "object":
        more = [] if form.get("additionalProperties") is False else ["…"]
        fields = [*form.get("properties", ()), *more]
        return [f"`{{{', '.join(fields)}}}`" if "properties" in form else "mapping"]
    bounds = " and ".join(f"{sign} {form[bound]:g}" for bound, sign in _BOUNDS.items() if bound in form)
    return [f"{form.get('format') or _KINDS[kind]} {bounds}".strip()]


def _value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _escape(text: str) -> str:
    """Escape the characters that Markdown would interpret outside of code."""
    parts = re.split(r"(`[^`]*`)", text)
    return "".join(part if part.startswith("`") else re.sub(r"([*<$])", r"\\\1", part) for part in parts)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])
