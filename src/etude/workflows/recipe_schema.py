"""A JSON Schema of recipe files, with which an editor completes, explains and checks their keys."""

from collections.abc import Iterable

from etude.config.phases import differs_by_phase
from etude.config.recipes import built_in_recipes, load_recipe
from etude.config.schema import OWN_OBJECTIVE, Config, ObjectiveConfig
from etude.config.value_schemas import Schema, alternatives, kind_of, loosened, value_schemas
from etude.hub.adapter_config import ADAPTER
from etude.hub.families import FAMILIES
from etude.hub.family import OWN_PREFIX
from etude.objectives.registry import BUILT_IN, find_objective, variants_of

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
    phase = _mapping(["share", *filter(differs_by_phase, keys)])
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
        "model.family": [_one_of([*buildable, ADAPTER]), {"type": "string"}],
        "model.size": [_one_of(shapes), count, {"type": "null"}],
        _NAME: [_one_of(OBJECTIVES), {"type": "string", "pattern": r".:\w+$"}],
        "callbacks": [*keys["callbacks"]["anyOf"], {"type": "null"}],
    }
    for key, own in forms.items():
        keys[key] = {"description": keys[key]["description"], "default": keys[key]["default"], "anyOf": own}
    for key in ("data.valid", "data.test"):
        fraction = next(form for form in alternatives(keys[key]) if kind_of(form) == "number")
        fraction |= {"minimum": 0, "exclusiveMaximum": 1}
    return keys


def option_schemas(objective: str) -> dict[str, Schema]:
    """With those of the objectives that it may come to."""
    found: dict[str, list[Schema]] = {}
    for variant in variants_of(objective):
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
