"""A JSON Schema of recipe files, with which an editor completes, explains and checks their keys.

The values that each key takes, as JSON Schema (draft 7, which editors know best).
"""

from collections.abc import Iterable, Iterator
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from etude.config.fields import Section
from etude.config.recipes import built_in_recipes, load_recipe
from etude.config.schema import OWN_OBJECTIVE, Config, ObjectiveConfig
from etude.config.settings import fields_of, may_vary_by_phase
from etude.hf.backend_loading import BACKEND_FAMILY
from etude.hf.families.base import OWN_PREFIX
from etude.hf.families.registry import FAMILIES
from etude.objectives.registry import BUILT_IN, find_objective, list_variants

Schema = dict[str, Any]

# Readers of YAML disagree on whether `1e-4`, `10_000` and `yes` are text. Etude takes them as they are meant.
_AS_TEXT = {
    "integer": (r"^[-+]?\d[\d_]*((\.\d*)?[eE]\+?\d+)?$", "Expected a whole number."),
    "number": (r"^[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?$", "Expected a number."),
    "boolean": (r"^([Yy]es|YES|[Nn]o|NO|[Oo]n|ON|[Oo]ff|OFF|true|false)$", "Expected true or false."),
}
_BOUNDS = {"ge": "minimum", "le": "maximum"}  # pydantic leaves those of a narrowed type untranslated


def value_schemas(section: type[Section], prefix: str = "") -> dict[str, Schema]:
    """By dotted key, each with its description and its default."""
    whole = section.model_json_schema(schema_generator=_Generator)
    tree, schemas = _as_written(whole, whole.get("$defs", {})), {}
    for key, _ in fields_of(section):
        schema = tree
        for name in key.split("."):
            schema = schema["properties"][name]
        schemas[prefix + key] = schema
    return schemas


def alternatives(schema: Schema) -> Iterator[Schema]:
    if "anyOf" not in schema:
        yield schema
    for option in schema.get("anyOf", ()):
        yield from alternatives(option)


def json_type(schema: Schema) -> str:
    """The JSON type that is meant, where others are taken for it."""
    return schema["type"] if isinstance(schema["type"], str) else schema["type"][0]


class _Generator(GenerateJsonSchema):
    def function_before_schema(self, schema: Any) -> Schema:
        """A list or a mapping has such a validator in order to take shorter forms."""
        inner = super().function_before_schema(schema)
        return inner | {"abbreviated": True} if inner.get("type") in ("array", "object") else inner


def _as_written(generated: Schema, definitions: Schema) -> Schema:
    """With references written out, and the other ways in which a file may spell the value."""
    if "$ref" in generated:
        generated = definitions[generated["$ref"].rpartition("/")[2]] | generated
    schema: Schema = {}
    for word, value in generated.items():
        if word == "anyOf":
            schema[word] = [_as_written(option, definitions) for option in value]
        elif word == "properties":
            schema[word] = {name: _as_written(own, definitions) for name, own in value.items()}
        elif word in ("items", "additionalProperties") and isinstance(value, dict):
            schema[word] = _as_written(value, definitions)
        elif word == "prefixItems":  # a pair of one kind
            schema["items"] = _as_written(value[0], definitions)
        elif word == "description":
            schema[word] = " ".join(value.split())
        elif word == "const":
            schema["enum"] = [value]
        elif word not in ("$ref", "$defs", "title"):
            schema[word] = value
    schema |= {bound: schema.pop(word) for word, bound in _BOUNDS.items() if word in schema}
    if "enum" in schema and "type" not in schema:  # of words and numbers, such as auto, 0 and 1
        values = schema.pop("enum")
        kinds = {"string": str, "integer": int}
        options = [
            {"type": name, "enum": [value for value in values if isinstance(value, kind)]}
            for name, kind in kinds.items()
        ]
        return schema | {"anyOf": options}
    if schema.pop("abbreviated", False):
        notes = {word: schema.pop(word) for word in ("description", "default") if word in schema}
        return notes | {"anyOf": _abbreviations(schema)}
    return schema if "enum" in schema else loosened(schema)


def _abbreviations(schema: Schema) -> list[Schema]:
    """A list may be its only entry, and an entry its first field; a mapping may be a list, or one line."""
    if schema["type"] == "object":
        return [schema, {"type": "array", "items": schema["additionalProperties"]}, {"type": "string"}]
    entry = schema["items"]
    if "properties" in entry:
        entry = {"anyOf": [next(iter(entry["properties"].values())), entry]}
    return [entry, schema | {"items": entry}]


def loosened(schema: Schema) -> Schema:
    """A number may be written as text, and text as a number."""
    kind = schema.get("type")
    if kind in _AS_TEXT:
        pattern, message = _AS_TEXT[kind]
        return schema | {"type": [kind, "string"], "pattern": pattern, "patternErrorMessage": message}
    if kind == "string" and "format" not in schema:  # such as a label or a column that is called 0
        return schema | {"type": ["string", "number"]}
    return schema


OBJECTIVES = (*BUILT_IN, OWN_OBJECTIVE)
_NAME = "objective.name"
_SHARE = loosened({"type": "number", "exclusiveMinimum": 0, "maximum": 1})
_OPTION = r"^objective\.[^.]+$"


def recipe_schema() -> Schema:
    keys, recipes = key_schemas(), list(built_in_recipes())
    extends = {
        "description": "The built-in recipe that this file changes, or another file, relative to this one.",
        "anyOf": [{"enum": recipes}, {"type": "string", "pattern": r"[./\\]"}],
    }
    share = {"description": "The phase's share of the run's length.", **_SHARE}
    phase = _mapping(["share", *filter(may_vary_by_phase, keys)])
    phase["properties"]["objective"] = {"type": ["object", "null"]}
    keys["phases"]["anyOf"] = [{"type": "array", "items": phase}, {"type": "null"}]
    definitions = keys | {"extends": extends, "share": share}

    choices = []
    objectives = {recipe: load_recipe(recipe).config().objective.name for recipe in recipes}
    for name in OBJECTIVES:
        definitions[name] = _options(name)
        own = [recipe for recipe, objective in objectives.items() if objective == name]
        choices.append({"if": _chooses(name, own), "then": _reference(name)})
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        **_mapping(["extends", *keys]),
        "allOf": choices,
        "definitions": definitions,
    }


def key_schemas() -> dict[str, Schema]:
    """Every key but the objectives' options, with what their types alone do not say."""
    keys = value_schemas(Config)
    buildable = {name.removeprefix(OWN_PREFIX): family for name, family in FAMILIES.items() if family.init}
    shapes = dict.fromkeys(shape for family in buildable.values() for shape in family.shapes)
    count = {"type": ["string", "number"], "pattern": r"^\d+(\.\d+)?[kmbKMB]?$"}
    forms: dict[str, list[Schema]] = {
        # A stored config names the family of model.pretrained, which may be any.
        "model.family": [_one_of([*buildable, BACKEND_FAMILY]), {"type": "string"}],
        "model.size": [_one_of(shapes), count, {"type": "null"}],
        _NAME: [_one_of(OBJECTIVES), {"type": "string", "pattern": r".:\w+$"}],
        "callbacks": [*keys["callbacks"]["anyOf"], {"type": "null"}],
    }
    for key, own in forms.items():
        keys[key] = {"description": keys[key]["description"], "default": keys[key]["default"], "anyOf": own}
    for key in ("data.valid", "data.test"):
        fraction = next(form for form in alternatives(keys[key]) if json_type(form) == "number")
        fraction |= {"minimum": 0, "exclusiveMaximum": 1}
    return keys


def option_schemas(objective: str) -> dict[str, Schema]:
    """With those of the objectives that it may come to."""
    found: dict[str, list[Schema]] = {}
    for variant in list_variants(objective):
        for key, schema in value_schemas(find_objective(variant).Options, "objective.").items():
            if key != _NAME and schema not in found.setdefault(key, []):
                found[key].append(schema)
    return {
        key: own[0] if len(own) == 1 else {"description": own[0]["description"], "anyOf": own}
        for key, own in found.items()
    }


def _mapping(keys: Iterable[str], prefix: str = "") -> Schema:
    """The keys under `prefix`, each of which may be nested, dotted, or partly both."""
    keys, properties = [key for key in keys if key.startswith(prefix)], {}
    for key in keys:
        parts = key.removeprefix(prefix).split(".")
        for section in (".".join(parts[:depth]) for depth in range(1, len(parts))):
            if section not in properties:
                properties[section] = _mapping(keys, f"{prefix}{section}.")
        properties[".".join(parts)] = _reference(key)
    # Which options there are depends on the objective, and `_options` says.
    return {
        "type": ["object", "null"],
        "properties": properties,
        **({} if prefix else {"patternProperties": {_OPTION: {}}}),
        "additionalProperties": prefix == "objective.",
    }


def _options(objective: str) -> Schema:
    """What this objective adds to the file, and to each of its phases."""
    nested = {key.removeprefix("objective."): schema for key, schema in option_schemas(objective).items()}
    nested["name"] = {}
    section = {"properties": nested, "additionalProperties": False}
    place = f"{objective}/properties/objective/properties"
    dotted = {f"objective.{name}": _reference(f"{place}/{name}") for name in nested}
    return {
        "properties": {"objective": section, **dotted, "phases": {"items": _reference(objective)}},
        "propertyNames": {"anyOf": [{"enum": list(dotted)}, {"not": {"pattern": _OPTION}}]},
    }


def _chooses(objective: str, recipes: list[str]) -> Schema:
    """Whether the file names this objective, or names none and extends a recipe that does."""
    ways = [_names({"const": objective})]
    if recipes:
        inherited = _has("extends", {"enum": recipes}) | {"not": _names({})}
        ways.append(inherited | {"required": []} if objective == ObjectiveConfig().name else inherited)
    return {"anyOf": ways}


def _names(objective: Schema) -> Schema:
    return {"anyOf": [_has("objective", _has("name", objective)), _has(_NAME, objective)]}


def _has(key: str, value: Schema) -> Schema:
    return {"type": "object", "required": [key], "properties": {key: value}}


def _one_of(words: Iterable[str]) -> Schema:
    return {"type": "string", "enum": list(words)}


def _reference(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}
