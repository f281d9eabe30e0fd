"""The values that each key takes, as JSON Schema (draft 7, which editors know best)."""

from collections.abc import Iterator
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from etude.config.fields import Section
from etude.config.keys import fields_of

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


def kind_of(schema: Schema) -> str:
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
